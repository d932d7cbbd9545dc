//! A relay's progress: its row in `postrider.checkpoints`, the lease on that row, the fenced save,
//! and the holes that the row shows.
//!
//! The order is always: confirm, save, acknowledge the slot. So a slot behind the checkpoint is
//! normal, and a slot ahead of it is a hole.

pub mod hole;
mod lease;
mod stored;

pub use lease::{Lease, SaveDetails};
pub use stored::{Checkpoint, Phase, emit_key};
