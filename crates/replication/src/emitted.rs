//! The WAL messages that `postrider.emit` writes.
//!
//! Any role can write a WAL message with any prefix, so an event carries a proof that the function
//! wrote it. A message is one byte for the format, the proof, and the event's values as a tuple. The
//! proof covers the transaction's id, so a message that is copied into another transaction is no event.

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
        if prefix != self.prefix.as_bytes() {
            return None;
        }
        if content.try_get_u8().ok()? != FORMAT {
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

#[cfg(test)]
mod tests {
    use super::*;

    const PREFIX: &[u8] = b"postrider:shop";
    const XID: u32 = 7;

    fn key() -> EmitKey {
        EmitKey::new("shop", b"secret".into())
    }

    fn event() -> Tuple {
        Tuple::from_values(&[Some("order"), None, Some("{}")])
    }

    fn signed(secret: &[u8], body: &[u8]) -> Bytes {
        let proof = Sha256::digest([secret, &XID.to_be_bytes(), &Sha256::digest(body)].concat());
        [&[FORMAT], &proof[..PROOF_BYTES], body].concat().into()
    }

    #[test]
    fn a_signed_message_gives_its_values() {
        assert_eq!(
            key().open(XID, PREFIX, signed(b"secret", event().bytes())),
            Some(event())
        );
    }

    #[test]
    fn a_message_of_another_slot_transaction_or_secret_is_no_event() {
        let message = signed(b"secret", event().bytes());
        assert_eq!(key().open(XID, b"postrider:shop2", message.clone()), None);
        assert_eq!(key().open(XID + 1, PREFIX, message), None);
        assert_eq!(
            key().open(XID, PREFIX, signed(b"guess", event().bytes())),
            None
        );
    }

    #[test]
    fn a_message_that_is_changed_or_cut_short_anywhere_is_no_event() {
        let message = signed(b"secret", event().bytes());
        for offset in 0..message.len() {
            let mut changed = message.to_vec();
            changed[offset] ^= 1;
            assert_eq!(key().open(XID, PREFIX, changed.into()), None);
            assert_eq!(key().open(XID, PREFIX, message.slice(..offset)), None);
        }
    }

    #[test]
    fn a_signed_message_that_holds_no_tuple_is_no_event() {
        assert_eq!(key().open(XID, PREFIX, signed(b"secret", b"\0\x05")), None);
    }
}
