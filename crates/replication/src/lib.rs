//! Slots and publications, and the stream of records that they give, in commit order.

pub mod creation;
mod decoder;
pub mod emitted;
mod failure;
mod owner;
mod pacer;
pub mod pgoutput;
pub mod publication;
mod reader;
pub mod slot;
pub mod standbys;
pub mod storage;
mod walsender;

pub use decoder::{Item, LargeRow, Shape, Stamp};
pub use owner::{Owner, owner_of};
pub use reader::{Beginning, Reader};
pub use walsender::Walsender;
