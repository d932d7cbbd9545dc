//! The files that hold a table's rows, and the changes to them that make Postgres skip rows.
//!
//! None leaves a mark on the publication. An unlogged table writes no WAL, and is rewritten when
//! it is made logged again. And a partition leaves the publication as soon as
//! `DETACH ... CONCURRENTLY` begins, while statements that began earlier go on writing to it.
//! Postgres 14 also overlooks some attached partitions.

mod attach;
mod column_types;
mod comparison;
mod detach;
mod rewrite;
mod sighting;
mod snapshot;
mod watch;

pub use attach::overlooks_attach;
pub use sighting::{Sighting, Storage};
pub use watch::{DETACHED, Look, StorageWatch};
