//! The reader's thread: frames in, status updates out.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{FutureExt, future::OptionFuture};
use pgwire_replication::protocol::{ReplicationCopyData, parse_copy_data};
use postrider_event::{Fault, Lsn, ReadFailure, Result};
use postrider_postgres::{OrFault, Socket};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot, watch},
    time::{Instant, MissedTickBehavior},
};

use super::closed;
use crate::{Item, LargeRow, decoder::Decoder, emitted, link::reported, pacer::Pacer, pgoutput};

const READ_BYTES: usize = 256 << 10;
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const PING_AFTER: Duration = Duration::from_secs(5);
/// A frame's tag and length.
const FRAME_HEADER: usize = 5;
/// Where pgoutput's own bytes start in a CopyData frame that holds XLogData.
const PGOUTPUT_OFFSET: usize = FRAME_HEADER + 25;
/// A frame that is larger than this is not read before it is known to be wanted.
const LARGE_FRAME: usize = 4 << 20;
/// The code of the warning that Postgres 18 gives, where older versions fail, if the publication is missing.
const PUBLICATION_SKIPPED: &str = "55000";

/// Where the stream stands with the very large row at the front of its buffer.
enum Permission {
    NotAsked,
    Awaited(oneshot::Receiver<LargeRow>),
    Given(LargeRow),
}

/// What to do with the frame at the front of the buffer.
enum Treatment {
    Read,
    Discard,
    Wait,
}

pub(super) struct Stream {
    socket: Socket,
    buffer: BytesMut,
    decoder: Decoder,
    /// Bytes still to be thrown away, of a large message that is not wanted.
    discard: usize,
    permission: Permission,
    received: Lsn,
    pacer: Pacer,
    silence_limit: Duration,
}

impl Stream {
    pub(super) fn new(socket: Socket, decoder: Decoder, silence_limit: Duration) -> Self {
        let buffer = BytesMut::with_capacity(READ_BYTES);
        Self {
            socket,
            buffer,
            decoder,
            discard: 0,
            permission: Permission::NotAsked,
            received: Lsn(0),
            pacer: Pacer::new(),
            silence_limit,
        }
    }

    pub(super) async fn run(
        mut self,
        batches: mpsc::Sender<Result<Vec<Item>, ReadFailure>>,
        mut acknowledgements: watch::Receiver<Lsn>,
    ) {
        let mut batch = Vec::new();
        match self.pump(&batches, &mut acknowledgements, &mut batch).await {
            Ok(()) => {
                let last = *acknowledgements.borrow();
                let _ = tokio::time::timeout(Duration::from_secs(1), self.say_goodbye(last)).await;
            }
            Err(fault) => {
                drop(self);
                // What came before the error is sound, and may be all that can ever be read.
                let _ = batches.send(Ok(batch)).await;
                let _ = batches.send(Err(fault)).await;
            }
        }
    }

    /// Returns when the relay lets go.
    async fn pump(
        &mut self,
        batches: &mpsc::Sender<Result<Vec<Item>, ReadFailure>>,
        acknowledgements: &mut watch::Receiver<Lsn>,
        batch: &mut Vec<Item>,
    ) -> Result<(), ReadFailure> {
        let mut ticks = tokio::time::interval(STATUS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (started, mut listening_since) = (Instant::now(), Instant::now());
        loop {
            let answer = match &mut self.permission {
                Permission::Awaited(answer) => Some(answer),
                Permission::NotAsked | Permission::Given(_) => None,
            };
            let is_listening = batch.is_empty() && answer.is_none();
            tokio::select! {
                biased;
                changed = acknowledgements.changed() => {
                    let Ok(()) = changed else { return Ok(()) };
                    let lsn = *acknowledgements.borrow_and_update();
                    self.send_status(Some(lsn), false).await?;
                }
                _ = ticks.tick() => {
                    let silence = if is_listening { listening_since.elapsed() } else { Duration::ZERO };
                    if silence > self.silence_limit {
                        return Err(Fault::transient("the replication connection went silent").into());
                    }
                    self.send_status(None, silence > PING_AFTER).await?;
                }
                permit = batches.reserve(), if !batch.is_empty() => {
                    let Ok(permit) = permit else { return Ok(()) };
                    let capacity = batch.len();
                    permit.send(Ok(std::mem::replace(batch, Vec::with_capacity(capacity))));
                    if let Some(pause) = self.pacer.pause(started.elapsed().as_micros() as i64) {
                        std::thread::sleep(pause);
                    }
                    listening_since = Instant::now();
                }
                Some(answer) = OptionFuture::from(answer) => {
                    let Ok(answer) = answer else { return Ok(()) };
                    self.permission = Permission::Given(answer);
                    listening_since = Instant::now();
                }
                read = self.socket.read_buf(&mut self.buffer), if is_listening => {
                    if read.or_fault()? == 0 {
                        return Err(closed().into());
                    }
                    listening_since = Instant::now();
                    self.read_what_has_arrived();
                    let reply_requested = self.take_frames(batch)?;
                    if reply_requested {
                        self.send_status(None, false).await?;
                    }
                }
            }
        }
    }

    /// TLS yields one record per read. An error or the end of the stream shows again on the next one.
    fn read_what_has_arrived(&mut self) {
        while self.buffer.len() < READ_BYTES / 2
            && matches!(
                self.socket.read_buf(&mut self.buffer).now_or_never(),
                Some(Ok(1..))
            )
        {}
    }

    /// Decodes the complete frames in the buffer. Returns whether the server wants a reply.
    fn take_frames(&mut self, batch: &mut Vec<Item>) -> Result<bool, ReadFailure> {
        let mut reply_requested = false;
        while let Some((tag, payload)) = self.next_frame(batch)? {
            match tag {
                b'd' => match parse_copy_data(payload).or_fault()? {
                    ReplicationCopyData::XLogData {
                        server_time_micros,
                        data,
                        ..
                    } => {
                        batch.extend(self.decoder.decode(data)?);
                        self.pacer
                            .saw_message(server_time_micros, self.decoder.last_commit_time());
                    }
                    ReplicationCopyData::KeepAlive {
                        wal_end,
                        reply_requested: requested,
                        ..
                    } => {
                        reply_requested |= requested;
                        self.received = self.received.max(Lsn(wal_end.0));
                        self.pacer.saw_keepalive();
                        batch.extend(self.decoder.keepalive(Lsn(wal_end.0)));
                    }
                },
                b'N' if reported(&payload).is(PUBLICATION_SKIPPED) => {
                    batch.push(Item::PublicationMissing)
                }
                b'E' => {
                    return Err(crate::failure::judge(
                        reported(&payload),
                        self.decoder.open_transaction(),
                    ));
                }
                b'c' | b'C' => return Err(closed().into()),
                _ => {}
            }
        }
        Ok(reply_requested)
    }

    fn next_frame(&mut self, batch: &mut Vec<Item>) -> Result<Option<(u8, Bytes)>, ReadFailure> {
        loop {
            let discarded = self.discard.min(self.buffer.len());
            self.buffer.advance(discarded);
            self.discard -= discarded;
            let Some(&[tag, a, b, c, d]) = self.buffer.first_chunk() else {
                return Ok(self.await_more(0));
            };
            let size = 1 + u32::from_be_bytes([a, b, c, d]) as usize;
            if size < FRAME_HEADER {
                return Err(
                    Fault::transient("Postgres sent a frame with an impossible length").into(),
                );
            }
            if tag == b'd' && size > LARGE_FRAME {
                match self.treat_large(size, batch)? {
                    Treatment::Read => {}
                    Treatment::Wait => return Ok(self.await_more(0)),
                    Treatment::Discard => {
                        self.discard = size;
                        continue;
                    }
                }
            }
            if self.buffer.len() < size {
                return Ok(self.await_more(size - self.buffer.len()));
            }
            self.permission = Permission::NotAsked;
            let payload = if matches!(self.buffer[..size].get(PGOUTPUT_OFFSET), Some(b'B' | b'C')) {
                // Nothing of a Begin or Commit is kept.
                self.buffer.split_to(size).freeze().slice(FRAME_HEADER..)
            } else if size < READ_BYTES {
                // A slice would keep the whole buffer alive for as long as one small row waits.
                let copy = Bytes::copy_from_slice(&self.buffer[FRAME_HEADER..size]);
                self.buffer.advance(size);
                copy
            } else {
                let rest = BytesMut::from(&self.buffer[size..]);
                std::mem::replace(&mut self.buffer, rest)
                    .freeze()
                    .slice(FRAME_HEADER..size)
            };
            return Ok(Some((tag, payload)));
        }
    }

    /// Any role can write a message of a gigabyte, or such a row in another table of the publication. Those
    /// must not cost the relay that memory.
    fn treat_large(
        &mut self,
        size: usize,
        batch: &mut Vec<Item>,
    ) -> Result<Treatment, ReadFailure> {
        let start = self
            .buffer
            .get(PGOUTPUT_OFFSET..)
            .and_then(<[u8]>::first_chunk);
        let Some(&[kind, a, b, c, d]) = start else {
            return Ok(Treatment::Wait);
        };
        Ok(match (kind, &self.permission) {
            (b'M', _) if size > emitted::LARGEST => {
                let is_transactional = a & 1 == 1;
                if is_transactional {
                    batch.push(self.decoder.pass_over()?);
                }
                Treatment::Discard
            }
            (b'I', Permission::NotAsked) => {
                let (ask, answer) = oneshot::channel();
                batch.push(Item::LargeRow(u32::from_be_bytes([a, b, c, d]), ask));
                self.permission = Permission::Awaited(answer);
                Treatment::Wait
            }
            (b'I', Permission::Awaited(_)) => Treatment::Wait,
            (b'I', Permission::Given(LargeRow::Skip)) => {
                batch.push(self.decoder.pass_over()?);
                self.permission = Permission::NotAsked;
                Treatment::Discard
            }
            _ if pgoutput::carries_no_event(kind) => Treatment::Discard,
            _ => Treatment::Read,
        })
    }

    fn await_more<T>(&mut self, missing: usize) -> Option<T> {
        self.buffer
            .reserve(if missing > 0 && self.buffer.len() >= READ_BYTES {
                missing
            } else {
                missing.max(READ_BYTES / 2)
            });
        None
    }

    /// Postgres takes any reader that reports a flush position for a standby, and under
    /// `synchronous_standby_names = '*'` would make commits wait for it. So the flush position is
    /// withdrawn in the same write that reports it. The write position then lets a shutdown finish.
    async fn send_status(&mut self, acknowledge: Option<Lsn>, ping: bool) -> Result<()> {
        let mut frames = Vec::with_capacity(78);
        let updates = acknowledge
            .map(|lsn| (lsn, lsn))
            .into_iter()
            .chain([(self.received, Lsn(0))]);
        for (written, flushed) in updates {
            frames.put_u8(b'd');
            frames.put_u32(38);
            frames.put_u8(b'r');
            for field in [written.0, flushed.0, 0, 0] {
                frames.put_u64(field);
            }
            frames.put_u8(ping.into());
        }
        self.socket.write_all(&frames).await.or_fault()?;
        self.socket.flush().await.or_fault()
    }

    async fn say_goodbye(&mut self, acknowledged: Lsn) -> Result<()> {
        self.send_status(Some(acknowledged), false).await?;
        self.socket.write_all(b"X\0\0\0\x04").await.or_fault()?;
        self.socket.flush().await.or_fault()?;
        // Closing with unread data would reset the connection before the server has read ours.
        tokio::io::copy(&mut self.socket, &mut tokio::io::sink())
            .await
            .map(drop)
            .or_fault()
    }
}
