//! The loop of the reader's thread: frames come in, and status updates go out.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_util::{FutureExt, future::OptionFuture};
use pgwire_replication::protocol::{ReplicationCopyData, parse_copy_data};
use postrider_event::{Fault, FaultKind, Lsn, ReadFailure, Result};
use postrider_postgres::{OrFault, Socket};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot, watch},
    time::{Instant, MissedTickBehavior},
};

use super::frames::{BUFFER_BYTES, COPY_DATA, Frames, Next};
use crate::{
    decoder::{Decoder, Item, LargeRow},
    failure::{self, connection_closed},
    pacer::Pacer,
};

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// After this much silence, status updates ask the server for a reply.
const PING_AFTER: Duration = Duration::from_secs(5);
const TERMINATE_LIMIT: Duration = Duration::from_secs(1);

// The tags of the protocol's messages.
const NOTICE_RESPONSE: u8 = b'N';
const ERROR_RESPONSE: u8 = b'E';
const COPY_DONE: u8 = b'c';
const COMMAND_COMPLETE: u8 = b'C';
const STANDBY_STATUS_UPDATE: u8 = b'r';

/// The whole Terminate message.
const TERMINATE: &[u8] = b"X\0\0\0\x04";

type BatchSender = mpsc::Sender<Result<Vec<Item>, ReadFailure>>;

/// Whether a status update asks the server to answer at once.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reply {
    Wanted,
    NotWanted,
}

/// A replication connection that streams.
pub(super) struct Stream {
    socket: Socket,
    frames: Frames,
    decoder: Decoder,
    pacer: Pacer,
    /// The items that the relay has not taken yet. The socket is not read while there are any.
    batch: Vec<Item>,
    /// The relay's answer to an [`Item::LargeRow`], while it is awaited.
    large_row_answer: Option<oneshot::Receiver<LargeRow>>,
    /// The end of the WAL, according to the server's keepalives.
    received: Lsn,
    /// Whether a keepalive has asked for a status update that is not sent yet.
    owes_status: bool,
    silence_limit: Duration,
}

impl Stream {
    pub(super) fn new(socket: Socket, decoder: Decoder, silence_limit: Duration) -> Self {
        Self {
            socket,
            frames: Frames::new(),
            decoder,
            pacer: Pacer::new(),
            batch: Vec::new(),
            large_row_answer: None,
            received: Lsn(0),
            owes_status: false,
            silence_limit,
        }
    }

    /// Runs until the stream fails or the relay closes one of the channels.
    pub(super) async fn run(
        mut self,
        batches: BatchSender,
        mut acknowledgements: watch::Receiver<Lsn>,
    ) {
        match self.serve(&batches, &mut acknowledgements).await {
            Ok(()) => {
                let last = *acknowledgements.borrow();
                let _ = tokio::time::timeout(TERMINATE_LIMIT, self.terminate(last)).await;
            }
            Err(failure) => {
                // The relay may be slow to take the rest, and the slot is freed meanwhile.
                drop(self.socket);
                drop(self.frames);
                // What came before the error is sound, and may be all that can ever be read.
                let _ = batches.send(Ok(self.batch)).await;
                let _ = batches.send(Err(failure)).await;
            }
        }
    }

    /// Returns `Ok` when the relay has closed a channel.
    async fn serve(
        &mut self,
        batches: &BatchSender,
        acknowledgements: &mut watch::Receiver<Lsn>,
    ) -> Result<(), ReadFailure> {
        let mut ticks = tokio::time::interval(STATUS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let started = Instant::now();
        let mut listening_since = started;
        loop {
            let is_listening = self.batch.is_empty() && self.large_row_answer.is_none();
            tokio::select! {
                biased;
                changed = acknowledgements.changed() => {
                    let Ok(()) = changed else { return Ok(()) };
                    let lsn = *acknowledgements.borrow_and_update();
                    self.send_acknowledgement(lsn).await?;
                }
                _ = ticks.tick() => {
                    // The time spent waiting for the relay says nothing about the server.
                    let silence = if is_listening {
                        listening_since.elapsed()
                    } else {
                        Duration::ZERO
                    };
                    self.keep_alive(silence).await?;
                }
                permit = batches.reserve(), if !self.batch.is_empty() => {
                    let Ok(permit) = permit else { return Ok(()) };
                    let next_batch = Vec::with_capacity(self.batch.len());
                    permit.send(Ok(std::mem::replace(&mut self.batch, next_batch)));
                    if let Some(pause) = self.pacer.pause(started.elapsed().as_micros() as i64) {
                        std::thread::sleep(pause);
                    }
                    listening_since = Instant::now();
                }
                Some(answer) = OptionFuture::from(self.large_row_answer.as_mut()) => {
                    let Ok(answer) = answer else { return Ok(()) };
                    self.large_row_answer = None;
                    self.frames.decide(answer);
                    listening_since = Instant::now();
                }
                read = self.socket.read_buf(self.frames.buffer()), if is_listening => {
                    if read.or_fault()? == 0 {
                        return Err(connection_closed().into());
                    }
                    listening_since = Instant::now();
                    self.read_what_has_arrived();
                    self.decode_frames()?;
                    if self.owes_status {
                        self.send_status(Reply::NotWanted).await?;
                        self.owes_status = false;
                    }
                }
            }
        }
    }

    /// Reads on without waiting, because TLS yields only one record for each read.
    ///
    /// An error or the end of the stream is ignored here, since the next read meets it again.
    fn read_what_has_arrived(&mut self) {
        let buffer = self.frames.buffer();
        while buffer.len() < BUFFER_BYTES / 2 {
            let read = self.socket.read_buf(buffer).now_or_never();
            if !matches!(read, Some(Ok(1..))) {
                break;
            }
        }
    }

    /// Adds the items of all complete frames to the batch.
    fn decode_frames(&mut self) -> Result<(), ReadFailure> {
        loop {
            match self.frames.next()? {
                Next::Frame { tag, body } => self.handle_frame(tag, body)?,
                Next::LargeInsert { table } => {
                    let (send_answer, answer) = oneshot::channel();
                    self.batch.push(Item::LargeRow(table, send_answer));
                    self.large_row_answer = Some(answer);
                }
                Next::Skipped => self.batch.push(self.decoder.skip()?),
                Next::Pending => return Ok(()),
            }
        }
    }

    fn handle_frame(&mut self, tag: u8, body: Bytes) -> Result<(), ReadFailure> {
        match tag {
            COPY_DATA => self.handle_copy_data(body),
            NOTICE_RESPONSE => {
                if failure::warns_of_missing_publication(&body) {
                    self.batch.push(Item::PublicationMissing);
                }
                Ok(())
            }
            ERROR_RESPONSE => {
                let fault = failure::from_response(&body);
                Err(failure::classify(fault, self.decoder.open_transaction()))
            }
            COPY_DONE | COMMAND_COMPLETE => Err(connection_closed().into()),
            _ => Ok(()),
        }
    }

    fn handle_copy_data(&mut self, body: Bytes) -> Result<(), ReadFailure> {
        let item = match parse_copy_data(body).or_fault()? {
            ReplicationCopyData::XLogData {
                server_time_micros,
                data,
                ..
            } => {
                let item = self.decoder.decode(data)?;
                let committed_at = self.decoder.last_commit_time();
                self.pacer.saw_message(server_time_micros, committed_at);
                item
            }
            ReplicationCopyData::KeepAlive {
                wal_end,
                reply_requested,
                ..
            } => {
                let wal_end = Lsn(wal_end.0);
                self.owes_status |= reply_requested;
                self.received = self.received.max(wal_end);
                self.pacer.saw_keepalive();
                self.decoder.keepalive(wal_end)
            }
        };
        if let Some(item) = item {
            self.batch.push(item);
        }
        Ok(())
    }

    /// Tells the server that we are alive, and fails if the server has been silent for too long.
    async fn keep_alive(&mut self, silence: Duration) -> Result<()> {
        if silence > self.silence_limit {
            let what = "the replication connection went silent";
            return Err(Fault::new(FaultKind::ConnectionLost, what));
        }
        let reply = if silence > PING_AFTER {
            Reply::Wanted
        } else {
            Reply::NotWanted
        };
        self.send_status(reply).await
    }

    /// Reports how much has been received, which a server that is shutting down waits for.
    async fn send_status(&mut self, reply: Reply) -> Result<()> {
        let status = StatusUpdate::without_flush(self.received, reply);
        self.send(&status.encode()).await
    }

    /// Moves the slot, by reporting a flush position and withdrawing it in the same write.
    ///
    /// Postgres takes any reader that has a flush position for a standby. Under
    /// `synchronous_standby_names = '*'` it would then make every commit wait for the relay.
    async fn send_acknowledgement(&mut self, lsn: Lsn) -> Result<()> {
        let report = StatusUpdate {
            written: lsn,
            flushed: lsn,
            reply: Reply::NotWanted,
        };
        let withdrawal = StatusUpdate::without_flush(self.received, Reply::NotWanted);
        self.send(&[report.encode(), withdrawal.encode()].concat())
            .await
    }

    /// Sends the last acknowledgement and ends the session.
    async fn terminate(&mut self, acknowledged: Lsn) -> Result<()> {
        self.send_acknowledgement(acknowledged).await?;
        self.send(TERMINATE).await?;
        // Closing with unread data would reset the connection before the server has read ours.
        tokio::io::copy(&mut self.socket, &mut tokio::io::sink())
            .await
            .or_fault()?;
        Ok(())
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).await.or_fault()?;
        self.socket.flush().await.or_fault()
    }
}

/// The protocol's "Standby status update". The library's encoder can't give its positions different values.
struct StatusUpdate {
    written: Lsn,
    flushed: Lsn,
    reply: Reply,
}

impl StatusUpdate {
    /// The length of its frame, without the tag.
    const LENGTH: u32 = 38;

    fn without_flush(written: Lsn, reply: Reply) -> Self {
        Self {
            written,
            flushed: Lsn(0),
            reply,
        }
    }

    fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::with_capacity(1 + Self::LENGTH as usize);
        frame.put_u8(COPY_DATA);
        frame.put_u32(Self::LENGTH);
        frame.put_u8(STANDBY_STATUS_UPDATE);
        frame.put_u64(self.written.0);
        frame.put_u64(self.flushed.0);
        // Neither an applied position nor our clock is reported.
        frame.put_u64(0);
        frame.put_i64(0);
        frame.put_u8(u8::from(self.reply == Reply::Wanted));
        frame
    }
}
