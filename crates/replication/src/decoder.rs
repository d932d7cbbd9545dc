//! From pgoutput's messages to positions in commit order.

use bytes::Bytes;
use pgwire_replication::protocol::PG_EPOCH_MICROS;
use postrider_event::{Column, ColumnKind, Lsn, Position, ReadFailure, Tuple};
use postrider_outbox::column_kind;
use postrider_postgres::Charset;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use crate::{
    emitted::EmitKey,
    pgoutput::{self, Message},
    slot::two_phase_fault,
};

/// Where an insert or a transactional message stands in commit order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Its position.
    pub position: Position,
    /// When its transaction committed, in microseconds since 1970.
    pub committed_at: i64,
    /// Its transaction.
    pub xid: u32,
}

/// The columns of a table from here on. Postgres also repeats them after a publication changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The table.
    pub oid: u32,
    /// Its columns.
    pub columns: Vec<Column>,
    /// The transaction of its next row.
    pub xid: u32,
}

/// One step of the stream.
#[derive(Debug)]
pub enum Item {
    /// It comes before a table's first row.
    Shape(Shape),
    /// An insert into the table with this oid.
    Row(Stamp, u32, Tuple),
    /// A very large insert into the table with this oid comes next. The stream waits for the answer, so
    /// that only one such row is in memory at a time, and none of a table that is not ours.
    LargeRow(u32, oneshot::Sender<LargeRow>),
    /// An event from `postrider.emit`.
    Emitted(Stamp, Tuple),
    /// Someone else's message. It takes a position, so that positions don't depend on the config.
    Foreign(Stamp),
    /// Every transaction that commits before this has been read.
    Boundary(Lsn),
    /// Postgres has skipped changes from a time when the publication did not exist.
    PublicationMissing,
}

/// What to do with a very large row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LargeRow {
    /// It comes as an [`Item::Row`].
    Read,
    /// It comes as an [`Item::Foreign`].
    Skip,
}

pub(crate) struct Decoder {
    slot: String,
    emit_key: EmitKey,
    charset: Charset,
    /// The stamp of the next insert or message, while inside a transaction.
    next: Option<Stamp>,
    domains: FxHashMap<u32, ColumnKind>,
    last_commit_time: i64,
}

impl Decoder {
    pub(crate) fn new(slot: String, emit_key: EmitKey, charset: Charset) -> Self {
        Self {
            slot,
            emit_key,
            charset,
            next: None,
            domains: FxHashMap::default(),
            last_commit_time: i64::MAX,
        }
    }

    /// When the transaction last begun committed, by the server's clock and epoch.
    pub(crate) fn last_commit_time(&self) -> i64 {
        self.last_commit_time
    }

    /// Where the transaction that is being read commits.
    pub(crate) fn open_transaction(&self) -> Option<Lsn> {
        self.next.map(|stamp| stamp.position.lsn)
    }

    pub(crate) fn malformed(&self) -> ReadFailure {
        let cause = "Postgres sent a message that is not valid pgoutput".into();
        ReadFailure::Undecodable {
            cause,
            transaction: self.open_transaction(),
        }
    }

    pub(crate) fn keepalive(&self, wal_end: Lsn) -> Option<Item> {
        self.next.is_none().then_some(Item::Boundary(wal_end))
    }

    /// Gives its position to an insert or a transactional message that is not read.
    pub(crate) fn pass_over(&mut self) -> Result<Item, ReadFailure> {
        self.stamp().map(Item::Foreign)
    }

    pub(crate) fn decode(&mut self, data: Bytes) -> Result<Option<Item>, ReadFailure> {
        Ok(
            match pgoutput::decode(data).ok_or_else(|| self.malformed())? {
                Message::Begin {
                    final_lsn,
                    commit_time,
                    xid,
                } => {
                    let committed_at = commit_time.saturating_add(PG_EPOCH_MICROS);
                    self.next = Some(Stamp {
                        position: Position::at(final_lsn),
                        committed_at,
                        xid,
                    });
                    self.last_commit_time = commit_time;
                    None
                }
                Message::Commit { end_lsn } => {
                    self.next = None;
                    Some(Item::Boundary(end_lsn))
                }
                Message::Type { oid, name } => {
                    self.domains.insert(oid, column_kind(&name));
                    None
                }
                Message::Relation { oid, columns } => {
                    let columns = columns.into_iter().map(|(name, oid)| Column {
                        name: self.charset.name(&name),
                        kind: self.kind(oid),
                    });
                    Some(Item::Shape(Shape {
                        oid,
                        columns: columns.collect(),
                        xid: self.next.ok_or_else(|| self.malformed())?.xid,
                    }))
                }
                Message::Insert { oid, tuple } => {
                    Some(Item::Row(self.stamp()?, oid, self.charset.tuple(tuple)))
                }
                Message::Logical {
                    transactional: true,
                    prefix,
                    content,
                } => {
                    let stamp = self.stamp()?;
                    Some(match self.emit_key.open(stamp.xid, &prefix, content) {
                        Some(tuple) => Item::Emitted(stamp, tuple),
                        None => Item::Foreign(stamp),
                    })
                }
                Message::TwoPhase => {
                    return Err(ReadFailure::Unsupported(two_phase_fault(&self.slot)));
                }
                Message::Logical {
                    transactional: false,
                    ..
                }
                | Message::Other => None,
            },
        )
    }

    fn stamp(&mut self) -> Result<Stamp, ReadFailure> {
        let stamp = self.next.ok_or_else(|| self.malformed())?;
        self.next = Some(Stamp {
            position: stamp.position.next(),
            ..stamp
        });
        Ok(stamp)
    }

    fn kind(&self, type_oid: u32) -> ColumnKind {
        match tokio_postgres::types::Type::from_oid(type_oid) {
            Some(builtin) => column_kind(builtin.name()),
            None => self
                .domains
                .get(&type_oid)
                .copied()
                .unwrap_or(ColumnKind::Text),
        }
    }
}
