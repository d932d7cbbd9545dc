//! Holds the slot and reads it, on a thread of its own.
//!
//! During a backlog this thread sleeps between reads, which a thread that serves other sockets could not
//! do. It reads no further than the relay takes, and keeps the connection alive meanwhile.

mod stream;

use std::time::Duration;

use postrider_event::{Fault, Lsn, ReadFailure, Result};
use postrider_postgres::{Connection, OrFault, within};
use tokio::sync::{mpsc, oneshot, watch};

use self::stream::Stream;
use crate::{Item, Link, decoder::Decoder, emitted::EmitKey, link::names_option};

const SILENCE_LIMIT: Duration = Duration::from_secs(25);

/// The slot, held. Dropping it lets go.
pub struct Reader {
    batches: mpsc::Receiver<Result<Vec<Item>, ReadFailure>>,
    acknowledged: watch::Sender<Lsn>,
    finished: oneshot::Receiver<()>,
    /// The server process that holds the slot for us.
    pub backend_pid: i32,
    /// The server's timeline.
    pub timeline: u32,
    /// The end of the WAL when the slot was taken.
    pub end_of_wal: Lsn,
}

impl Reader {
    /// Takes the slot on `connection`'s server. It acknowledges nothing until told to.
    ///
    /// A live walsender can be silent while it works through a huge transaction. So the silence that
    /// is put up with doubles with each of the `fruitless_tries` at the same position.
    pub async fn start(
        connection: &Connection,
        slot: &str,
        publication: &str,
        emit_key: EmitKey,
        fruitless_tries: u32,
    ) -> Result<Self> {
        let silence_limit = SILENCE_LIMIT * (1 << fruitless_tries.saturating_sub(1).min(8));
        let socket = connection.replication_socket();
        let slot = slot.to_owned();
        let publication = names_option(connection, publication).await?;
        let charset = connection.charset().await?;
        let decoder = Decoder::new(slot.clone(), emit_key, charset);
        let open = async move {
            let mut link = Link::new(socket.await?);
            let identity = (link.identify().await?, link.backend_pid().await?);
            link.start(&slot, &publication).await?;
            Ok((link.socket, identity))
        };
        let (send_batches, batches) = mpsc::channel(1);
        let (acknowledged, acknowledgements) = watch::channel(Lsn(0));
        let (report_start, started) = oneshot::channel();
        let (report_finish, finished) = oneshot::channel::<()>();
        let run = async move {
            let _dropped_at_the_end = report_finish;
            match within(Duration::from_secs(15), "starting replication", open).await {
                Err(fault) => drop(report_start.send(Err(fault))),
                Ok((socket, identity)) => {
                    let _ = report_start.send(Ok(identity));
                    Stream::new(socket, decoder, silence_limit)
                        .run(send_batches, acknowledgements)
                        .await;
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .or_fault()?;
        std::thread::Builder::new()
            .name("replication".into())
            .spawn(move || runtime.block_on(run))
            .or_fault()?;
        let ((timeline, end_of_wal), backend_pid) = started.await.map_err(|_| closed())??;
        Ok(Self {
            batches,
            acknowledged,
            finished,
            backend_pid,
            timeline,
            end_of_wal,
        })
    }

    /// The next items. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Item>, ReadFailure> {
        self.batches
            .recv()
            .await
            .unwrap_or_else(|| Err(closed().into()))
    }

    /// Lets Postgres forget every transaction that commits before `lsn`. Returns whether that is news.
    pub fn acknowledge(&self, lsn: Lsn) -> bool {
        self.acknowledged
            .send_if_modified(|current| std::mem::replace(current, lsn.max(*current)) < lsn)
    }

    /// Sends the last acknowledgement, and waits briefly for Postgres to free the slot.
    pub async fn close(self) {
        drop((self.acknowledged, self.batches));
        let _ = tokio::time::timeout(Duration::from_secs(1), self.finished).await;
    }
}

fn closed() -> Fault {
    Fault::transient("Postgres closed the replication connection")
}
