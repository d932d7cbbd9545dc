//! How a chunk is laid out in its row.
//!
//! `tuples` has each event's row once, as pgoutput's TupleData. `details` has this for each message, big-endian:
//!
//! | Bytes | Meaning |
//! |---|---|
//! | 2 | Its event's place in `relations`, or 65535 if its event is that of the message before it |
//! | 8, 8, 8 | Only for a new event: its LSN, its ordinal, and its commit time in microseconds since 1970 |
//! | 2 | Its route's place in `routes` |
//! | 2, and 2 for each | The number of its other routes, and their places |

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use postrider_event::{
    Cause, Chunk, ChunkId, ChunkOutline, DestinationId, Fault, KeyId, Lsn, Mask, Position, Record,
    Relation, Result, RouteId, Sink, SpooledMessage, Tuple,
};
use tokio_postgres::Row;

const SAME_EVENT: u16 = u16::MAX;

/// The columns that [`outline`] reads.
pub(super) const OUTLINE_COLUMNS: &str = "line, number, sink, cause, destination, routing, pending, unrouted, bytes, keys, routes, route_masks";

/// The further columns that [`ChunkReader`] reads.
pub(super) const EVENT_COLUMNS: &str = "sequences, relations, details, tuples";

/// A chunk's messages, in the form of its columns.
#[derive(Default)]
pub(super) struct Encoded<'a> {
    pub relations: Vec<&'a Relation>,
    /// It begins with the routes of the chunk's outline.
    pub routes: Vec<&'a str>,
    pub details: Vec<u8>,
    pub tuples: Vec<&'a [u8]>,
}

/// The place of an item in a list, to which it is added if it is new.
fn intern<T: Copy>(list: &mut Vec<T>, item: T, is_same: impl Fn(T, T) -> bool) -> u16 {
    let known = list.iter().position(|&other| is_same(other, item));
    known.unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    }) as u16
}

impl<'a> Encoded<'a> {
    pub(super) fn new(chunk: &'a Chunk) -> Self {
        let mut encoded = Self::default();
        for message in &chunk.messages {
            encoded.route_number(&message.route);
        }
        let mut last_record = None;
        for message in &chunk.messages {
            let record = &message.record;
            if last_record.is_some_and(|last| Arc::ptr_eq(last, record)) {
                encoded.details.put_u16(SAME_EVENT);
            } else {
                encoded.put_event(record);
            }
            last_record = Some(record);
            encoded.put_route(&message.route);
            encoded.details.put_u16(message.other_routes.len() as u16);
            for route in &message.other_routes {
                encoded.put_route(route);
            }
        }
        encoded
    }

    fn put_event(&mut self, record: &'a Record) {
        let is_same = |a: &Relation, b: &Relation| std::ptr::eq(a, b) || a == b;
        let relation = intern(&mut self.relations, &record.relation, is_same);
        self.details.put_u16(relation);
        self.details.put_u64(record.position.lsn.0);
        self.details.put_u64(record.position.ordinal);
        self.details.put_i64(record.committed_at);
        self.tuples.push(record.tuple.bytes());
    }

    fn route_number(&mut self, route: &'a RouteId) -> u16 {
        intern(&mut self.routes, route.as_str(), |a, b| a == b)
    }

    fn put_route(&mut self, route: &'a RouteId) {
        let number = self.route_number(route);
        self.details.put_u16(number);
    }
}

/// What `details` says of one message.
pub(super) struct Detail {
    /// None if it has the event of the message before it.
    relation: Option<usize>,
    pub position: Position,
    committed_at: i64,
    route: usize,
    other_routes: Vec<usize>,
}

/// None if the bytes are damaged.
pub(super) fn details(mut bytes: &[u8]) -> Option<Vec<Detail>> {
    let mut all: Vec<Detail> = Vec::new();
    while !bytes.is_empty() {
        let relation = Some(bytes.try_get_u16().ok()?).filter(|&number| number != SAME_EVENT);
        let position = match relation {
            Some(_) => Position {
                lsn: Lsn(bytes.try_get_u64().ok()?),
                ordinal: bytes.try_get_u64().ok()?,
            },
            None => all.last()?.position,
        };
        let committed_at = match relation {
            Some(_) => bytes.try_get_i64().ok()?,
            None => all.last()?.committed_at,
        };
        let mut number = || bytes.try_get_u16().ok().map(usize::from);
        all.push(Detail {
            relation: relation.map(usize::from),
            position,
            committed_at,
            route: number()?,
            other_routes: (0..number()?).map(|_| number()).collect::<Option<_>>()?,
        });
    }
    Some(all)
}

/// Stands for a position in `shared_span`. Events that are near each other get numbers that are.
pub(super) fn span_number(position: Position) -> i64 {
    position.lsn.0.wrapping_add(position.ordinal) as i64
}

pub(super) fn damaged(row: &Row) -> Fault {
    let line: i64 = row.get("line");
    let number: i64 = row.get("number");
    Fault::setup(
        format!("chunk {number} of line {line} in postrider.spool is damaged"),
        "Restore that row from a backup, or delete it to go on without its events.",
    )
}

/// Reads the [`OUTLINE_COLUMNS`].
pub(super) fn outline(row: &Row) -> Result<ChunkOutline> {
    read_outline(row).ok_or_else(|| damaged(row))
}

fn read_outline(row: &Row) -> Option<ChunkOutline> {
    let number = |column| row.try_get::<_, i64>(column).ok().map(|value| value as u64);
    let name: &str = row.try_get("cause").ok()?;
    let cause = match Cause::ALL.into_iter().find(|cause| cause.name() == name)? {
        Cause::Refused(_) => Cause::Refused(number("destination").map(DestinationId)),
        other => other,
    };
    let keys: Vec<Option<i64>> = row.try_get("keys").ok()?;
    let routes: Vec<&str> = row.try_get("routes").ok()?;
    let masks: Vec<i64> = row.try_get("route_masks").ok()?;
    let pending = number("pending")?;
    if (Mask::BITS - pending.leading_zeros()) as usize > keys.len() {
        return None;
    }
    // The routes that only have the events already come last, and have no messages.
    let masks = masks.into_iter().chain(std::iter::repeat(0));
    Some(ChunkOutline {
        id: ChunkId {
            line: number("line")?,
            number: number("number")?,
        },
        sink: Sink::named(row.try_get("sink").ok()?)?,
        cause,
        routing: number("routing")?,
        pending,
        bytes: number("bytes")?,
        keys: keys
            .into_iter()
            .map(|key| key.map(|key| KeyId(key as u64)))
            .collect(),
        routes: routes
            .into_iter()
            .zip(masks)
            .map(|(route, mask)| (route.into(), mask as Mask))
            .collect(),
        unrouted: number("unrouted")?,
    })
}

/// Reads whole chunks. They share their relations, so that each shape is bound to the config only once.
#[derive(Default)]
pub struct ChunkReader {
    relations: Vec<Arc<Relation>>,
    /// The last value of the column `relations`, and what it stands for.
    last_json: String,
    last_list: Vec<Arc<Relation>>,
}

impl ChunkReader {
    /// Shapes come and go with DDL.
    const REMEMBERED: usize = 32;

    /// Reads the [`OUTLINE_COLUMNS`] and the [`EVENT_COLUMNS`].
    pub(super) fn read(&mut self, row: &Row) -> Result<Chunk> {
        let outline = outline(row)?;
        let messages = self.messages(row, &outline);
        Ok(Chunk {
            id: outline.id,
            sink: outline.sink,
            cause: outline.cause,
            routing: outline.routing,
            messages: messages.ok_or_else(|| damaged(row))?,
            pending: outline.pending,
            bytes: outline.bytes,
        })
    }

    fn messages(&mut self, row: &Row, outline: &ChunkOutline) -> Option<Vec<SpooledMessage>> {
        self.read_relations(row.get("relations"))?;
        let sequences: Option<Vec<Option<i64>>> = row.try_get("sequences").ok()?;
        let sequences = sequences.unwrap_or_default();
        let mut tuples = Bytes::copy_from_slice(row.get("tuples"));
        let all_bytes = tuples.len();
        // A row that waits for long must not keep its whole chunk in memory.
        let take_tuple = |rest: &mut Bytes| {
            let tuple = Tuple::take(rest)?;
            let is_most = tuple.bytes().len() * 2 > all_bytes;
            Some(if is_most { tuple } else { tuple.detached() })
        };
        let route = |number: usize| Some(outline.routes.get(number)?.0.clone());
        let details = details(row.try_get("details").ok()?)?;
        let mut messages: Vec<SpooledMessage> = Vec::with_capacity(details.len());
        for (place, detail) in details.into_iter().enumerate() {
            let record = match detail.relation {
                Some(relation) => Arc::new(Record {
                    relation: self.last_list.get(relation)?.clone(),
                    position: detail.position,
                    committed_at: detail.committed_at,
                    xid: None,
                    tuple: take_tuple(&mut tuples)?,
                }),
                None => messages.last()?.record.clone(),
            };
            let other_routes = detail.other_routes.into_iter().map(route);
            messages.push(SpooledMessage {
                record,
                route: route(detail.route)?,
                other_routes: other_routes.collect::<Option<_>>()?,
                key: *outline.keys.get(place)?,
                sequence: sequences.get(place).copied().flatten().map(|id| id as u64),
                is_unrouted: outline.unrouted.checked_shr(place as u32)? & 1 == 1,
            });
        }
        (messages.len() == outline.keys.len()).then_some(messages)
    }

    fn read_relations(&mut self, json: &str) -> Option<()> {
        if json == self.last_json {
            return Some(());
        }
        let mut list: Vec<Arc<Relation>> = serde_json::from_str(json).ok()?;
        if self.relations.len() > Self::REMEMBERED {
            self.relations.clear();
        }
        for relation in &mut list {
            match self.relations.iter().find(|known| *known == relation) {
                Some(known) => *relation = known.clone(),
                None => self.relations.push(relation.clone()),
            }
        }
        self.last_json = json.into();
        self.last_list = list;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk() -> Chunk {
        let record = Arc::new(Record {
            relation: Arc::new(Relation::emitted(String::new())),
            position: Position {
                lsn: Lsn(1),
                ordinal: 2,
            },
            committed_at: 3,
            xid: None,
            tuple: Tuple::from_values(&[Some("x")]),
        });
        let message = |route: &str, others: [&str; 2]| SpooledMessage {
            record: record.clone(),
            route: route.into(),
            other_routes: others.map(RouteId::from).into(),
            key: None,
            sequence: None,
            is_unrouted: false,
        };
        Chunk {
            id: ChunkId { line: 1, number: 0 },
            sink: Sink::AMQP,
            cause: Cause::Broker,
            routing: 0,
            messages: vec![message("a", ["c", "b"]), message("b", ["c", "a"])],
            pending: 3,
            bytes: 0,
        }
    }

    #[test]
    fn details_keep_their_stored_layout_and_an_event_is_stored_once() {
        let chunk = chunk();
        let encoded = Encoded::new(&chunk);
        let event = [1_u64, 2, 3].map(u64::to_be_bytes).concat();
        let routes = [0, 0, 0, 2, 0, 2, 0, 1, 255, 255, 0, 1, 0, 2, 0, 2, 0, 0];
        assert_eq!(encoded.details, [&[0, 0], &event[..], &routes].concat());
        assert_eq!(encoded.routes, ["a", "b", "c"]);
        assert_eq!(encoded.tuples.len(), 1);
    }

    #[test]
    fn details_that_are_cut_inside_a_message_are_refused() {
        let chunk = chunk();
        let bytes = Encoded::new(&chunk).details;
        let whole: Vec<_> = (0..=bytes.len())
            .filter_map(|length| Some(details(&bytes[..length])?.len()))
            .collect();
        assert_eq!(whole, [0, 1, 2]);
    }
}
