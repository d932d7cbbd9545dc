//! A relay's progress: its row in `postrider.checkpoints`, the lease on that row, the fenced save,
//! and the holes that the row shows.
//!
//! The order is always: confirm, save, acknowledge the slot. So a slot behind the checkpoint is
//! normal, and a slot ahead of it is a hole. The one exception is a slot that [`rest`] has moved.

pub mod hole;
mod horizon;
mod lease;
pub mod origin;
pub mod record;
pub mod rest;
mod resumption;
mod stored;
pub mod table_spans;

pub use lease::{Lease, SaveDetails};
pub use resumption::{Baseline, Resumption};
pub use stored::{Checkpoint, Phase, emit_key};
