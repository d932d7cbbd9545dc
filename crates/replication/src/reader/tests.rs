//! Tests of the frames, the decoder and the stream together, against a server that the test plays.

use std::time::Duration;

use pgwire_replication::protocol::PG_EPOCH_MICROS;
use postrider_event::{ColumnKind, FaultKind, Lsn, Position, ReadFailure, Tuple};
use postrider_postgres::Charset;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    sync::{mpsc, oneshot, watch},
};

use super::{
    Reader,
    frames::{BUFFER_BYTES, Frames, LARGE_FRAME, Next},
    stream::Stream,
};
use crate::{
    decoder::{Decoder, Item, LargeRow},
    emitted::{self, EmitKey},
};

const TABLE: u32 = 16_400;
const XID: u32 = 750;
const COMMIT_LSN: Lsn = Lsn(0x1000);
const END_LSN: Lsn = Lsn(0x1030);

fn frame(tag: u8, body: &[u8]) -> Vec<u8> {
    let length = 4 + body.len() as u32;
    [&[tag], &length.to_be_bytes()[..], body].concat()
}

/// Wraps the parts of one pgoutput message in XLogData.
fn xlog_data(parts: &[&[u8]]) -> Vec<u8> {
    frame(b'd', &[b"w", &[0; 24][..], &parts.concat()].concat())
}

fn begin() -> Vec<u8> {
    xlog_data(&[
        b"B",
        &COMMIT_LSN.0.to_be_bytes(),
        &[0; 8],
        &XID.to_be_bytes(),
    ])
}

fn commit() -> Vec<u8> {
    xlog_data(&[
        b"C\0",
        &COMMIT_LSN.0.to_be_bytes(),
        &END_LSN.0.to_be_bytes(),
        &[0; 8],
    ])
}

fn insert(value: &str) -> Vec<u8> {
    let tuple = Tuple::from_values(&[Some(value)]);
    xlog_data(&[b"I", &TABLE.to_be_bytes(), b"N", tuple.bytes()])
}

fn large_insert() -> Vec<u8> {
    insert(&"x".repeat(LARGE_FRAME))
}

const TRANSACTIONAL: u8 = 1;
const NOT_TRANSACTIONAL: u8 = 0;

fn logical_message(flags: u8, content_bytes: usize) -> Vec<u8> {
    let length = (content_bytes as u32).to_be_bytes();
    xlog_data(&[
        b"M",
        &[flags],
        &[0; 8],
        b"other\0",
        &length,
        &vec![0; content_bytes],
    ])
}

fn keepalive(wal_end: u64) -> Vec<u8> {
    frame(
        b'd',
        &[b"k", &wal_end.to_be_bytes()[..], &[0; 8], &[1]].concat(),
    )
}

/// An ErrorResponse or a NoticeResponse.
fn response(tag: u8, code: &str) -> Vec<u8> {
    frame(tag, format!("C{code}\0Mtext\0\0").as_bytes())
}

/// A reader and the server's end of its socket, which holds `socket_bytes` at a time.
fn connect(socket_bytes: usize) -> (Reader, DuplexStream) {
    let (ours, servers) = tokio::io::duplex(socket_bytes);
    let decoder = Decoder::new("slot".into(), EmitKey::new("slot", vec![]), Charset::Utf8);
    let stream = Stream::new(Box::new(ours), decoder, Duration::from_secs(60));
    let (send_batches, batches) = mpsc::channel(1);
    let (acknowledged, acknowledgements) = watch::channel(Lsn(0));
    let (_, finished) = oneshot::channel();
    tokio::spawn(stream.run(send_batches, acknowledgements));
    let reader = Reader {
        batches,
        acknowledged,
        finished,
        backend_pid: 0,
        timeline: 1,
        end_of_wal: Lsn(0),
    };
    (reader, servers)
}

/// All that a reader gives until it fails.
struct Outcome {
    items: Vec<Item>,
    /// The table of each large row that the reader asked about.
    questions: Vec<u32>,
    failure: ReadFailure,
}

impl Outcome {
    /// Names each item, with the number of its position within the transaction.
    fn summary(&self) -> Vec<String> {
        let number = |wanted: Position| {
            std::iter::successors(Some(Position::at(COMMIT_LSN)), |last| Some(last.next()))
                .take(10)
                .position(|position| position == wanted)
                .unwrap()
        };
        let describe = |item: &Item| match item {
            Item::Row(stamp, _, tuple) => {
                let bytes = tuple.value(0).unwrap().len();
                format!("row {} of {bytes} bytes", number(stamp.position))
            }
            Item::Foreign(stamp) => format!("foreign {}", number(stamp.position)),
            Item::Boundary(lsn) => format!("boundary {:x}", lsn.0),
            other => format!("{other:?}"),
        };
        self.items.iter().map(describe).collect()
    }
}

/// Has the server send `frames` and then end the stream.
async fn read_with(frames: &[Vec<u8>], socket_bytes: usize, answer: LargeRow) -> Outcome {
    let (mut reader, server) = connect(socket_bytes);
    let (mut from_reader, mut to_reader) = tokio::io::split(server);
    let bytes = [frames.concat(), frame(b'c', b"")].concat();
    tokio::spawn(async move { to_reader.write_all(&bytes).await });
    tokio::spawn(async move { tokio::io::copy(&mut from_reader, &mut tokio::io::sink()).await });

    let mut items = Vec::new();
    let mut questions = Vec::new();
    loop {
        let batch = match reader.next().await {
            Ok(batch) => batch,
            Err(failure) => {
                return Outcome {
                    items,
                    questions,
                    failure,
                };
            }
        };
        for item in batch {
            if let Item::LargeRow(table, send_answer) = item {
                questions.push(table);
                send_answer.send(answer).unwrap();
            } else {
                items.push(item);
            }
        }
    }
}

async fn read(frames: &[Vec<u8>]) -> Outcome {
    read_with(frames, 64 << 10, LargeRow::Read).await
}

#[tokio::test]
async fn a_transaction_reads_the_same_however_its_bytes_are_split() {
    let frames = [begin(), insert("a"), insert("bb"), commit()];
    for socket_bytes in [1, 2, 7, 31, 4096] {
        let outcome = read_with(&frames, socket_bytes, LargeRow::Read).await;
        assert_eq!(
            outcome.summary(),
            ["row 0 of 1 bytes", "row 1 of 2 bytes", "boundary 1030"]
        );
        assert!(
            matches!(outcome.failure, ReadFailure::Lost(fault) if fault.kind == FaultKind::ConnectionLost)
        );
    }
}

#[tokio::test]
async fn a_row_has_its_table_its_transaction_and_a_commit_time_since_1970() {
    let outcome = read(&[begin(), insert("a")]).await;
    let [Item::Row(stamp, TABLE, tuple)] = &outcome.items[..] else {
        panic!("{:?}", outcome.items);
    };
    assert_eq!(stamp.xid, XID);
    assert_eq!(stamp.committed_at, PG_EPOCH_MICROS);
    assert_eq!(tuple.value(0), Some(&b"a"[..]));
}

#[tokio::test]
async fn a_column_of_a_domain_has_the_kind_of_its_base_type() {
    const JSONB: u32 = 3802;
    const DOMAIN: u32 = 20_000;
    const UNKNOWN: u32 = 20_001;
    let column = |type_oid: u32| [b"\0name\0", &type_oid.to_be_bytes()[..], &[0; 4]].concat();
    let domain = xlog_data(&[b"Y", &DOMAIN.to_be_bytes(), b"\0bytea\0"]);
    let columns = [JSONB, DOMAIN, UNKNOWN].map(column).concat();
    let relation = xlog_data(&[
        b"R",
        &TABLE.to_be_bytes(),
        b"public\0outbox\0d\0\x03",
        &columns,
    ]);

    let outcome = read(&[begin(), domain, relation]).await;
    let [Item::Shape(shape)] = &outcome.items[..] else {
        panic!("{:?}", outcome.items);
    };
    let kinds: Vec<_> = shape.columns.iter().map(|column| column.kind).collect();
    assert_eq!(
        kinds,
        [ColumnKind::Json, ColumnKind::Bytea, ColumnKind::Text]
    );
    assert_eq!(shape.oid, TABLE);
    assert_eq!(shape.xid, XID);
}

#[tokio::test]
async fn a_keepalive_is_a_boundary_only_between_transactions() {
    let frames = [
        keepalive(0x10),
        begin(),
        keepalive(0x2000),
        commit(),
        keepalive(0x3000),
    ];
    let outcome = read(&frames).await;
    assert_eq!(
        outcome.summary(),
        ["boundary 10", "boundary 1030", "boundary 3000"]
    );
}

#[tokio::test]
async fn a_foreign_message_of_any_size_takes_a_position_only_if_it_is_transactional() {
    for bytes in [3, LARGE_FRAME, emitted::LARGEST] {
        let frames = [
            begin(),
            logical_message(NOT_TRANSACTIONAL, bytes),
            logical_message(TRANSACTIONAL, bytes),
            insert("a"),
        ];
        assert_eq!(
            read(&frames).await.summary(),
            ["foreign 0", "row 1 of 1 bytes"]
        );
    }
}

#[tokio::test]
async fn each_large_row_is_asked_about_and_is_read_whole_if_wanted() {
    let outcome = read(&[begin(), large_insert(), large_insert(), insert("a")]).await;
    assert_eq!(outcome.questions, [TABLE, TABLE]);
    assert_eq!(
        outcome.summary(),
        [
            "row 0 of 4194304 bytes",
            "row 1 of 4194304 bytes",
            "row 2 of 1 bytes"
        ]
    );
}

#[tokio::test]
async fn a_large_row_that_is_skipped_keeps_its_position() {
    let frames = [begin(), large_insert(), large_insert(), insert("a")];
    let outcome = read_with(&frames, 64 << 10, LargeRow::Skip).await;
    assert_eq!(outcome.questions, [TABLE, TABLE]);
    assert_eq!(
        outcome.summary(),
        ["foreign 0", "foreign 1", "row 2 of 1 bytes"]
    );
}

#[test]
fn the_buffer_does_not_grow_for_frames_that_are_thrown_away() {
    let update = xlog_data(&[b"U", &vec![0; LARGE_FRAME]]);
    let message = logical_message(TRANSACTIONAL, emitted::LARGEST);
    let bytes = [update, message, large_insert(), commit()].concat();
    let mut frames = Frames::new();
    let mut whole_frames = 0;
    for chunk in bytes.chunks(50_000) {
        frames.buffer().extend_from_slice(chunk);
        loop {
            match frames.next().unwrap() {
                Next::Frame { .. } => whole_frames += 1,
                Next::LargeInsert { .. } => frames.decide(LargeRow::Skip),
                Next::Skipped => {}
                Next::Pending => break,
            }
        }
        assert!(frames.buffer().capacity() <= BUFFER_BYTES);
    }
    assert_eq!(whole_frames, 1);
}

#[tokio::test]
async fn only_the_notice_of_a_missing_publication_is_passed_on() {
    let outcome = read(&[response(b'N', "01000"), response(b'N', "55000")]).await;
    assert_eq!(outcome.summary(), ["PublicationMissing"]);
}

#[tokio::test]
async fn an_error_comes_after_the_rows_before_it_and_names_their_transaction() {
    let outcome = read(&[begin(), insert("a"), response(b'E', "22012")]).await;
    assert_eq!(outcome.summary(), ["row 0 of 1 bytes"]);
    assert!(matches!(
        outcome.failure,
        ReadFailure::Undecodable {
            transaction: Some(COMMIT_LSN),
            ..
        }
    ));
}

#[tokio::test]
async fn a_row_outside_a_transaction_is_undecodable() {
    let outcome = read(&[insert("a")]).await;
    assert!(matches!(
        outcome.failure,
        ReadFailure::Undecodable {
            transaction: None,
            ..
        }
    ));
}

#[tokio::test]
async fn a_prepared_transaction_is_unsupported() {
    let outcome = read(&[xlog_data(&[b"b"])]).await;
    assert!(matches!(outcome.failure, ReadFailure::Unsupported(_)));
}

#[tokio::test]
async fn a_frame_that_is_shorter_than_its_header_ends_the_stream() {
    let outcome = read(&[b"d\0\0\0\x03".to_vec()]).await;
    assert!(
        matches!(outcome.failure, ReadFailure::Lost(fault) if fault.kind == FaultKind::Unknown)
    );
}

#[tokio::test]
async fn closing_sends_the_last_acknowledgement_withdraws_it_and_terminates() {
    const STATUS_BYTES: usize = 39;
    let (mut reader, mut server) = connect(4096);
    server.write_all(&keepalive(0x3000)).await.unwrap();
    reader.next().await.unwrap();
    assert!(reader.acknowledge(END_LSN));
    assert!(!reader.acknowledge(COMMIT_LSN));
    reader.close().await;

    let mut sent = Vec::new();
    while !sent.ends_with(b"X\0\0\0\x04") {
        assert_ne!(server.read_buf(&mut sent).await.unwrap(), 0);
    }
    let number = |bytes: &[u8]| u64::from_be_bytes(bytes.try_into().unwrap());
    let written_and_flushed: Vec<_> = sent
        .chunks_exact(STATUS_BYTES)
        .map(|status| [number(&status[6..14]), number(&status[14..22])])
        .collect();
    assert!(written_and_flushed.ends_with(&[[END_LSN.0, END_LSN.0], [0x3000, 0]]));
}
