//! A relay's durable state: setting it up, finding holes in it, and saving it.
//!
//! The order is always: confirm, save, acknowledge the slot. So a slot behind the checkpoint is
//! normal, and a slot ahead of it is a hole.

pub mod cleanup;
pub mod existing;
mod hole;
mod lease;
mod plan;
mod reset;
pub mod setup;
mod stored;
pub mod teardown;

pub use hole::{require_known_tables, verify, verify_all};
pub use lease::{Annex, Lease, write_outcomes};
pub use plan::{AfterPublish, ExistingRows, Outbox, Plan, find_table};
pub use reset::{Reset, reset};
pub use stored::{Checkpoint, Phase, emit_key};
