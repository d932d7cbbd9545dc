//! The user's tables: finding and describing them, scanning them, and marking and deleting rows.

mod catalog;
pub mod cleanup;
mod key_values;
mod plan;
mod scan;

pub use catalog::{
    HAS_CHILD_TABLES_SQL, IS_LOGGED_SQL, KeyColumn, Lookup, Partition, Table, column_kind,
    source_name,
};
pub use plan::{AfterPublish, Outbox, Plan};
pub use scan::{CopiedRows, Scan};
