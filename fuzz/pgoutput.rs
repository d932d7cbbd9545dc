//! No bytes make the decoder panic, and a row that it accepts has exactly the values that it was sent.

#![no_main]

use bytes::Bytes;
use postrider_event::Tuple;
use postrider_replication::pgoutput::{Message, decode};

/// An insert's tuple follows its tag, its table's oid and the byte `N`.
const TUPLE_OFFSET: usize = 6;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match decode(Bytes::copy_from_slice(input)) {
        Some(Message::Insert { tuple, .. }) => {
            let rebuilt = Tuple::from_cells(tuple.cells());
            assert!(input[TUPLE_OFFSET..].starts_with(rebuilt.bytes()));
        }
        Some(Message::Logical { content, .. }) => assert!(input.ends_with(&content)),
        _ => {}
    }
});
