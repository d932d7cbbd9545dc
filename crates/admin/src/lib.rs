//! What is done to a relay from outside its event path: set-up, diagnosis, operators' requests,
//! reset and teardown. Everything here returns data, and nothing prints.

mod column_history;
mod config;
pub mod operator;
mod readiness;
mod reset;
pub mod setup;
pub mod survey;
mod tables;
pub mod teardown;

pub use column_history::ColumnHistory;
pub use config::{OutboxConfig, SourceConfig};
pub use readiness::{Purpose, Ready, adopt_new_tables, can_run};
pub use reset::{Reset, reset};
pub use tables::find_table;
