//! The events that wait in Postgres: the spool, with the copy of a table's existing rows, dead letters,
//! and scheduled events.
//!
//! Operators only record requests on dead letters. The leader carries them out, and every change
//! that it makes is part of its fenced save.

pub mod backfill;
pub mod discarded;
pub mod existing;
mod large;
pub mod leader;
pub mod letter_row;
mod outcomes;
mod record_columns;
pub mod schedule;
pub mod sending;
pub mod spool;

pub use outcomes::{SaveLabels, write_outcomes};
