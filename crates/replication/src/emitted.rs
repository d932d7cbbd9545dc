//! The WAL messages that `postrider.emit` writes.

use bytes::{Buf, Bytes};
use postrider_event::Tuple;
use sha2::{Digest, Sha256};

const FORMAT: u8 = 1;
const PROOF_BYTES: usize = 16;

/// No message from `postrider.emit` is larger than this, with its framing.
pub(crate) const LARGEST: usize = (16 << 20) + 1024;

/// Recognises the messages that are addressed to one slot and signed with its secret.
#[derive(Clone)]
pub struct EmitKey {
    prefix: String,
    secret: Vec<u8>,
}

impl EmitKey {
    /// The key of this slot.
    pub fn new(slot: &str, secret: Vec<u8>) -> Self {
        Self {
            prefix: format!("postrider:{slot}"),
            secret,
        }
    }

    /// The event's values, if `postrider.emit` wrote this message in transaction `xid`.
    pub fn open(&self, xid: u32, prefix: &[u8], mut content: Bytes) -> Option<Tuple> {
        if prefix != self.prefix.as_bytes() || content.try_get_u8().ok()? != FORMAT {
            return None;
        }
        let (proof, signed) = content.split_first_chunk::<PROOF_BYTES>()?;
        let expected = Sha256::new()
            .chain_update(&self.secret)
            .chain_update(xid.to_be_bytes())
            .chain_update(Sha256::digest(signed))
            .finalize();
        if expected[..PROOF_BYTES] != *proof {
            return None;
        }
        content.advance(PROOF_BYTES);
        Tuple::take(&mut content)
    }
}
