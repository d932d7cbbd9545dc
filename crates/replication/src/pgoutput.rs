//! The messages of pgoutput's protocol version 1, as "Logical Replication Message Formats" in the
//! Postgres manual gives them.

use bytes::{Buf, Bytes};
use postrider_event::{Lsn, Tuple};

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
        columns: Vec<(Bytes, u32)>,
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
    /// A step of a prepared transaction. Only a slot with `two_phase` gives these, whatever the version.
    TwoPhase,
    /// An update, delete, truncate or origin: none of them is an event. Or the abort of a streamed
    /// transaction, which Postgres 18 sends for a large one that was rolled back, though none of it was sent.
    Other,
}

/// Whether a message that begins with this byte can be passed over unread.
pub(crate) fn carries_no_event(tag: u8) -> bool {
    matches!(tag, b'U' | b'D' | b'T' | b'O' | b'A')
}

/// Decodes one message, or nothing if it is malformed.
pub fn decode(mut input: Bytes) -> Option<Message> {
    let input = &mut input;
    Some(match input.try_get_u8().ok()? {
        b'B' => Message::Begin {
            final_lsn: Lsn(input.try_get_u64().ok()?),
            commit_time: input.try_get_i64().ok()?,
            xid: input.try_get_u32().ok()?,
        },
        b'C' => {
            let (_flags, _commit_lsn) = (input.try_get_u8().ok()?, input.try_get_u64().ok()?);
            let (end_lsn, _commit_time) =
                (Lsn(input.try_get_u64().ok()?), input.try_get_i64().ok()?);
            Message::Commit { end_lsn }
        }
        b'R' => {
            let oid = input.try_get_u32().ok()?;
            let (_schema, _table, _identity) =
                (c_string(input)?, c_string(input)?, input.try_get_u8().ok()?);
            let columns = (0..input.try_get_u16().ok()?).map(|_| {
                let (_flags, name) = (input.try_get_u8().ok()?, c_string(input)?);
                let (type_oid, _modifier) = (input.try_get_u32().ok()?, input.try_get_i32().ok()?);
                Some((name, type_oid))
            });
            Message::Relation {
                oid,
                columns: columns.collect::<Option<_>>()?,
            }
        }
        b'Y' => {
            let (oid, _schema) = (input.try_get_u32().ok()?, c_string(input)?);
            Message::Type {
                oid,
                name: String::from_utf8_lossy(&c_string(input)?).into_owned(),
            }
        }
        b'I' => {
            let oid = input.try_get_u32().ok()?;
            input.try_get_u8().ok().filter(|&kind| kind == b'N')?;
            Message::Insert {
                oid,
                tuple: Tuple::take(input)?,
            }
        }
        b'M' => {
            let (flags, _lsn) = (input.try_get_u8().ok()?, input.try_get_u64().ok()?);
            let prefix = c_string(input)?;
            input
                .try_get_u32()
                .ok()
                .filter(|&length| length as usize == input.len())?;
            Message::Logical {
                transactional: flags & 1 == 1,
                prefix,
                content: std::mem::take(input),
            }
        }
        b'b' | b'P' | b'K' | b'r' => Message::TwoPhase,
        tag if carries_no_event(tag) => Message::Other,
        _ => return None,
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
