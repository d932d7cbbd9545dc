//! The files that hold a table's rows, and the two changes to them that make Postgres skip rows.
//!
//! Neither leaves a mark on the publication. An unlogged table writes no WAL, and is rewritten when
//! it is made logged again. And a partition leaves the publication as soon as
//! `DETACH ... CONCURRENTLY` begins, while statements that began earlier go on writing to it.

mod column_types;
mod comparison;
mod detach;
mod rewrite;
mod sighting;
mod snapshot;
mod watch;

pub use sighting::{Sighting, Storage};
pub use watch::{Look, StorageWatch};
