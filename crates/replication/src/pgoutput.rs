//! The messages of pgoutput's protocol version 1, as "Logical Replication Message Formats" in the
//! Postgres manual gives them.

use bytes::{Buf, Bytes};
use postrider_event::{Lsn, Tuple};

// The tag with which each message begins.
pub(crate) const BEGIN: u8 = b'B';
pub(crate) const COMMIT: u8 = b'C';
pub(crate) const INSERT: u8 = b'I';
pub(crate) const MESSAGE: u8 = b'M';
const RELATION: u8 = b'R';
const TYPE: u8 = b'Y';
const UPDATE: u8 = b'U';
const DELETE: u8 = b'D';
const TRUNCATE: u8 = b'T';
const ORIGIN: u8 = b'O';
const STREAM_ABORT: u8 = b'A';
const BEGIN_PREPARE: u8 = b'b';
const PREPARE: u8 = b'P';
const COMMIT_PREPARED: u8 = b'K';
const ROLLBACK_PREPARED: u8 = b'r';

/// One message. Rows and contents are slices of the input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the manual's")]
pub enum Message {
    Begin {
        final_lsn: Lsn,
        commit_time: i64,
        xid: u32,
    },
    Commit {
        end_lsn: Lsn,
    },
    Relation {
        oid: u32,
        columns: Vec<RelationColumn>,
    },
    /// For a domain, `name` is that of its base type.
    Type {
        oid: u32,
        name: String,
    },
    Insert {
        oid: u32,
        tuple: Tuple,
    },
    Logical {
        transactional: bool,
        prefix: Bytes,
        content: Bytes,
    },
    /// A step of a prepared transaction. Only a slot with `two_phase` gives these, in any protocol version.
    TwoPhase,
    /// An update, delete, truncate or origin: none of them is an event. Nor is a Stream Abort, which
    /// Postgres 18 sends for a large transaction that was rolled back, although it sent none of it.
    Other,
}

/// A column of a [`Message::Relation`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    /// Its name, in the connection's encoding.
    pub name: Bytes,
    /// Its type.
    pub type_oid: u32,
}

/// Whether a message with this tag can be thrown away unread.
pub(crate) fn carries_no_event(tag: u8) -> bool {
    matches!(tag, UPDATE | DELETE | TRUNCATE | ORIGIN | STREAM_ABORT)
}

/// Whether a logical message with these flags belongs to a transaction.
pub(crate) fn is_transactional(flags: u8) -> bool {
    flags & 1 == 1
}

/// Decodes one message, or nothing if it is malformed.
pub fn decode(mut input: Bytes) -> Option<Message> {
    match input.try_get_u8().ok()? {
        BEGIN => begin(input),
        COMMIT => commit(input),
        RELATION => relation(input),
        TYPE => data_type(input),
        INSERT => insert(input),
        MESSAGE => logical(input),
        BEGIN_PREPARE | PREPARE | COMMIT_PREPARED | ROLLBACK_PREPARED => Some(Message::TwoPhase),
        tag if carries_no_event(tag) => Some(Message::Other),
        _ => None,
    }
}

fn begin(mut input: Bytes) -> Option<Message> {
    Some(Message::Begin {
        final_lsn: Lsn(input.try_get_u64().ok()?),
        commit_time: input.try_get_i64().ok()?,
        xid: input.try_get_u32().ok()?,
    })
}

fn commit(mut input: Bytes) -> Option<Message> {
    let _flags = input.try_get_u8().ok()?;
    let _commit_lsn = input.try_get_u64().ok()?;
    let end_lsn = Lsn(input.try_get_u64().ok()?);
    let _commit_time = input.try_get_i64().ok()?;
    Some(Message::Commit { end_lsn })
}

fn relation(mut input: Bytes) -> Option<Message> {
    let oid = input.try_get_u32().ok()?;
    let _schema = c_string(&mut input)?;
    let _table = c_string(&mut input)?;
    let _replica_identity = input.try_get_u8().ok()?;
    let mut columns = Vec::new();
    for _ in 0..input.try_get_u16().ok()? {
        let _flags = input.try_get_u8().ok()?;
        let name = c_string(&mut input)?;
        let type_oid = input.try_get_u32().ok()?;
        let _type_modifier = input.try_get_i32().ok()?;
        columns.push(RelationColumn { name, type_oid });
    }
    Some(Message::Relation { oid, columns })
}

fn data_type(mut input: Bytes) -> Option<Message> {
    let oid = input.try_get_u32().ok()?;
    let _schema = c_string(&mut input)?;
    let name = String::from_utf8_lossy(&c_string(&mut input)?).into_owned();
    Some(Message::Type { oid, name })
}

fn insert(mut input: Bytes) -> Option<Message> {
    const NEW_TUPLE: u8 = b'N';
    let oid = input.try_get_u32().ok()?;
    if input.try_get_u8().ok()? != NEW_TUPLE {
        return None;
    }
    let tuple = Tuple::take(&mut input)?;
    Some(Message::Insert { oid, tuple })
}

fn logical(mut input: Bytes) -> Option<Message> {
    let flags = input.try_get_u8().ok()?;
    let _lsn = input.try_get_u64().ok()?;
    let prefix = c_string(&mut input)?;
    let length = input.try_get_u32().ok()?;
    if length as usize != input.len() {
        return None;
    }
    Some(Message::Logical {
        transactional: is_transactional(flags),
        prefix,
        content: input,
    })
}

fn c_string(input: &mut Bytes) -> Option<Bytes> {
    let text = input.split_to(input.iter().position(|&byte| byte == 0)?);
    input.advance(1);
    Some(text)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

    use super::*;

    fn insert(tuple: &Tuple) -> Bytes {
        [b"I\0\0\0\x07N", &tuple.bytes()[..]].concat().into()
    }

    const SAMPLES: [&[u8]; 5] = [
        b"B\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\x20\0\0\0\x30",
        b"C\0\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\x18\0\0\0\0\0\0\0\x20",
        b"R\0\0\0\x07public\0outbox\0d\0\x01\x01id\0\0\0\0\x14\xff\xff\xff\xff",
        b"Y\0\0\0\x07\0bytea\0",
        b"M\x01\0\0\0\0\0\0\0\x10prefix\0\0\0\0\x02hi",
    ];

    #[test]
    fn every_kind_of_message_decodes_whole_and_is_refused_when_cut_short() {
        for sample in SAMPLES {
            assert!(decode(Bytes::from_static(sample)).is_some());
            for length in 0..sample.len() {
                assert_eq!(decode(Bytes::from_static(&sample[..length])), None);
            }
        }
    }

    #[test]
    fn an_abort_is_no_event_and_streamed_changes_are_refused() {
        assert_eq!(
            decode(Bytes::from_static(b"A\0\0\0\x30\0\0\0\x31")),
            Some(Message::Other)
        );
        // Passing over these would send rows that may yet be rolled back.
        for streamed in [b"S", b"E", b"c", b"p"] {
            assert_eq!(decode(Bytes::from_static(streamed)), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_insert_gives_back_its_values_and_no_prefix_of_it_decodes(
            values in vec(option::of(vec(any::<u8>(), 0..20)), 0..6),
        ) {
            let whole = insert(&Tuple::from_values(&values));
            let Some(Message::Insert { oid: 7, tuple }) = decode(whole.clone()) else { panic!("not an insert") };
            prop_assert!(tuple.values().eq(values.iter().map(Option::as_deref)));
            for length in 0..whole.len() {
                prop_assert_eq!(decode(whole.slice(..length)), None);
            }
        }

        #[test]
        fn random_or_damaged_bytes_never_panic_and_never_give_a_short_row(
            sample in 0..=SAMPLES.len(), keep in 0..40usize, tail in vec(prop_oneof![0..3u8, Just(b't'), any::<u8>()], 0..40),
        ) {
            let row = insert(&Tuple::from_values(&[Some("abc"), None]));
            let start = SAMPLES.get(sample).copied().unwrap_or(&row);
            if let Some(Message::Insert { tuple, .. }) = decode([&start[..keep.min(start.len())], &tail].concat().into()) {
                prop_assert_eq!(tuple.values().count(), tuple.bytes().clone().get_u16() as usize);
            }
        }
    }
}
