//! The user's tables: finding and describing them, scanning them, and marking and deleting rows.

mod catalog;
pub mod cleanup;
mod identity;
mod key_values;
mod merged_scan;
mod plan;
mod row_set;
pub mod sample;
mod scan;
pub mod succession;
mod transactions;

pub use catalog::{
    HAS_CHILD_TABLES_SQL, IS_LOGGED_SQL, KeyColumn, Lookup, Partition, Table, column_kind,
};
pub use identity::{Identity, Relations, Seed};
pub use merged_scan::{Chronology, SelectedRow, Selection, merged_scan};
pub use plan::{AfterPublish, Outbox, Plan};
pub use postrider_routing::Mapping;
pub use row_set::RowSet;
pub use scan::Scan;
pub use transactions::{Moment, Span, Xid};
