//! The events that wait in Postgres: dead letters, and the copy of a table's existing rows.
//!
//! Operators only record requests on dead letters. The leader carries them out, and every change
//! that it makes is part of its fenced save.

pub mod existing;
mod large;
pub mod leader;
pub mod letter_row;
pub mod sending;
