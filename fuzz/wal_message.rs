//! No unsigned message is taken for an event. A signed one reaches the parser, whatever is in it, and
//! opens only in its own transaction.

#![no_main]

use bytes::Bytes;
use postrider_event::Tuple;
use postrider_replication::emitted::EmitKey;
use sha2::{Digest, Sha256};

const SECRET: &[u8] = b"secret";
const PREFIX: &[u8] = b"postrider:slot";
const XID: u32 = 7;
const FORMAT: u8 = 1;
const PROOF_BYTES: usize = 16;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let key = EmitKey::new("slot", SECRET.into());
    assert_eq!(key.open(XID, PREFIX, Bytes::copy_from_slice(input)), None);

    let proof = Sha256::digest([SECRET, &XID.to_be_bytes(), &Sha256::digest(input)].concat());
    let signed = Bytes::from([&[FORMAT], &proof[..PROOF_BYTES], input].concat());
    assert_eq!(key.open(XID + 1, PREFIX, signed.clone()), None);
    if let Some(tuple) = key.open(XID, PREFIX, signed) {
        let values: Vec<_> = tuple.values().collect();
        let rebuilt = Tuple::from_values(&values);
        assert!(input.starts_with(rebuilt.bytes()));
    }
});
