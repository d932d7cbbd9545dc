//! Holds the slot and reads it, on a thread of its own.
//!
//! During a backlog this thread sleeps between reads, which a thread that serves other sockets could not
//! do. It reads no further than the relay takes, and keeps the connection alive meanwhile.
//!
//! ```text
//! socket ─▶ frames ─▶ decoder ─▶ batches of items ─▶ Reader::next
//!    ▲
//!    └──── status updates ◀──── acknowledgements ◀── Reader::acknowledge
//! ```
//!
//! pgwire-replication parses the protocol's messages here, but its client is not used. That client
//! reads every message whole however large it is, drops the warning that a publication is missing,
//! and reports a flush position that can make the application's commits wait for us.

mod frames;
mod stream;
#[cfg(test)]
mod tests;

use std::time::Duration;

use postrider_event::{Lsn, ReadFailure, Result};
use postrider_postgres::{Connection, OrFault, Socket, within};
use tokio::sync::{mpsc, oneshot, watch};

use self::stream::Stream;
use crate::{
    creation::logging_waits,
    decoder::{Decoder, Item},
    emitted::EmitKey,
    failure::connection_closed,
    walsender::{Walsender, publication_option},
};

const START_LIMIT: Duration = Duration::from_secs(15);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// How long the server may be silent on the first try.
const SILENCE_LIMIT: Duration = Duration::from_secs(25);
const MOST_DOUBLINGS: u32 = 8;

/// A slot that is being read. Dropping this frees the slot.
pub struct Reader {
    batches: mpsc::Receiver<Result<Vec<Item>, ReadFailure>>,
    acknowledged: watch::Sender<Lsn>,
    /// Resolves when the thread ends.
    finished: oneshot::Receiver<()>,
    /// The server process that holds the slot for us.
    pub backend_pid: i32,
    /// The server's timeline.
    pub timeline: u32,
    /// The end of the WAL when the slot was taken.
    pub end_of_wal: Lsn,
}

/// Where a temporary slot begins.
#[derive(Clone, Debug)]
pub enum Beginning {
    /// Once every transaction that is writing now has ended.
    Now,
    /// Where the slot with this name stands. That slot may be in use, and is left as it is.
    AtSlot(String),
}

/// What the server says of itself before it streams.
struct Server {
    backend_pid: i32,
    timeline: u32,
    end_of_wal: Lsn,
}

impl Reader {
    /// Takes the slot on `connection`'s server. It acknowledges nothing until told to.
    ///
    /// A live walsender can be silent while it works through a huge transaction. So the silence that
    /// is allowed doubles with each of the `fruitless_tries` at the same position.
    pub async fn start(
        connection: &Connection,
        slot: &str,
        publication: &str,
        emit_key: EmitKey,
        fruitless_tries: u32,
    ) -> Result<Self> {
        let doublings = fruitless_tries.saturating_sub(1).min(MOST_DOUBLINGS);
        let silence_limit = SILENCE_LIMIT * 2u32.pow(doublings);
        let log_in = connection.replication_socket();
        Self::start_on(
            log_in,
            START_LIMIT,
            connection,
            slot,
            publication,
            emit_key,
            silence_limit,
        )
        .await
    }

    /// Creates a slot that lasts only as long as this reader, and reads it.
    pub async fn start_temporary(
        connection: &Connection,
        slot: &str,
        beginning: Beginning,
        publication: &str,
        emit_key: EmitKey,
    ) -> Result<Self> {
        let log_in = connection.replication_socket();
        let name = slot.to_owned();
        let create = async move {
            let mut walsender = Walsender::new(log_in.await?);
            match beginning {
                Beginning::Now => walsender.create_temporary_slot(&name).await?,
                Beginning::AtSlot(original) => walsender.copy_slot(&original, &name).await?,
            }
            Ok(walsender.into_socket())
        };
        let start = Self::start_on(
            create,
            Duration::MAX,
            connection,
            slot,
            publication,
            emit_key,
            SILENCE_LIMIT,
        );
        logging_waits(connection, slot, start).await
    }

    async fn start_on(
        log_in: impl Future<Output = Result<Socket>> + Send + 'static,
        start_limit: Duration,
        connection: &Connection,
        slot: &str,
        publication: &str,
        emit_key: EmitKey,
        silence_limit: Duration,
    ) -> Result<Self> {
        let slot = slot.to_owned();
        let publication = publication_option(connection, publication).await?;
        let decoder = Decoder::new(slot.clone(), emit_key, connection.charset().await?);

        let (send_batches, batches) = mpsc::channel(1);
        let (acknowledged, acknowledgements) = watch::channel(Lsn(0));
        let (report_start, started) = oneshot::channel();
        let (report_finish, finished) = oneshot::channel();
        // A socket belongs to the runtime that opens it, so the new thread also logs in.
        spawn_thread(async move {
            let open = async { take_slot(log_in.await?, &slot, &publication).await };
            match within(start_limit, "starting replication", open).await {
                Ok((socket, server)) => {
                    let _ = report_start.send(Ok(server));
                    let stream = Stream::new(socket, decoder, silence_limit);
                    stream.run(send_batches, acknowledgements).await;
                }
                Err(fault) => {
                    let _ = report_start.send(Err(fault));
                }
            }
            let _ = report_finish.send(());
        })?;

        let server = started.await.map_err(|_| connection_closed())??;
        Ok(Self {
            batches,
            acknowledged,
            finished,
            backend_pid: server.backend_pid,
            timeline: server.timeline,
            end_of_wal: server.end_of_wal,
        })
    }

    /// The next items. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Item>, ReadFailure> {
        match self.batches.recv().await {
            Some(batch) => batch,
            None => Err(connection_closed().into()),
        }
    }

    /// Lets Postgres forget every transaction that commits before `lsn`.
    ///
    /// Returns whether `lsn` is past all that was acknowledged before.
    pub fn acknowledge(&self, lsn: Lsn) -> bool {
        self.acknowledged.send_if_modified(|acknowledged| {
            let advances = lsn > *acknowledged;
            if advances {
                *acknowledged = lsn;
            }
            advances
        })
    }

    /// Sends the last acknowledgement, and waits briefly for Postgres to free the slot.
    pub async fn close(self) {
        // The thread ends once it finds either channel closed.
        drop(self.acknowledged);
        drop(self.batches);
        let _ = tokio::time::timeout(CLOSE_LIMIT, self.finished).await;
    }
}

async fn take_slot(socket: Socket, slot: &str, publication: &[u8]) -> Result<(Socket, Server)> {
    let mut walsender = Walsender::new(socket);
    let (timeline, end_of_wal) = walsender.identify().await?;
    let server = Server {
        backend_pid: walsender.backend_pid().await?,
        timeline,
        end_of_wal,
    };
    let socket = walsender.start(slot, publication).await?;
    Ok((socket, server))
}

/// Runs `work` on a new thread with a runtime of its own.
fn spawn_thread(work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .or_fault()?;
    std::thread::Builder::new()
        .name("replication".into())
        .spawn(move || runtime.block_on(work))
        .or_fault()?;
    Ok(())
}
