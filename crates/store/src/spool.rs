//! The chunks of `postrider.spool`, other than the existing rows in its line 0.

mod format;
mod reading;
mod summary;
mod writing;

pub use self::{
    format::ChunkReader,
    reading::{
        fetch, first_sequence, for_each_outline, for_each_waiting_message, for_each_waiting_record,
        has_sequence,
    },
    summary::{Group, Summary, WaitingKey, busiest_keys, summary},
};
pub(crate) use self::{
    reading::undelivered,
    writing::{insert, remove},
};
