//! Slots, publications and tables, and the stream of records that they give, in commit order.

mod catalog;
mod decoder;
pub mod emitted;
mod failure;
mod link;
mod pacer;
pub mod pgoutput;
pub mod publication;
mod reader;
mod scan;
pub mod slot;
pub mod storage;

pub use catalog::{Table, owner_of, source_name};
pub use decoder::{Item, LargeRow, Shape, Stamp};
pub use link::Link;
pub use reader::Reader;
pub use scan::Scan;
