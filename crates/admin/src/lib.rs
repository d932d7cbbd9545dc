//! What is done to a relay from outside its event path: set-up, diagnosis, operators' requests,
//! recovery, reset and teardown. Everything here returns data, and nothing prints.

pub mod check;
mod column_history;
mod config;
pub mod mapping;
mod measurements;
pub mod operator;
mod readiness;
pub mod recovery;
mod repair;
mod reset;
pub mod setup;
mod status;
pub mod survey;
mod tables;
pub mod teardown;

pub use column_history::ColumnHistory;
pub use config::{OnHole, OutboxConfig, SourceConfig};
pub use measurements::Measurements;
pub use readiness::{Purpose, Ready, adopt_new_tables, can_run, require_none_passed_over};
pub use reset::{Reset, reset};
pub use status::{Answer, AnswerSession, ObservedState, Presence, Recorded, State};
pub use tables::find_table;
