//! A command's own slot, and the care that keeps it from costing the database or the relay anything.

mod events;

use std::time::{Duration, Instant};

use postrider_event::{Fault, FaultKind, Lsn, ReadFailure, Record, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{
    Beginning, Item, Reader,
    slot::{Slot, prompt_standbys},
};

pub(super) use self::events::{Events, Sources};
use crate::output;

/// How often the slot is moved on, and how often its lag is looked at.
const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct TemporarySlot {
    name: String,
    reader: Reader,
    acknowledged_at: Instant,
    /// Every transaction that commits before this has been read.
    read_until: Lsn,
}

impl TemporarySlot {
    pub(super) async fn create(
        connection: &Connection,
        plan: &Plan,
        beginning: Beginning,
    ) -> Result<Self> {
        require_room(connection).await?;
        let pid: i32 = connection
            .row("SELECT pg_backend_pid() AS pid", &[])
            .await?
            .get("pid");
        let name = format!("postrider_temporary_{pid}");
        let emit_key = postrider_checkpoint::emit_key(connection, &plan.slot).await?;
        let may_wait = matches!(beginning, Beginning::Now);
        let explain_delay = async {
            tokio::time::sleep(INTERVAL).await;
            if may_wait {
                output::note("Waiting for the transactions that are writing now to end.");
            }
            std::future::pending().await
        };
        let reader = tokio::select! {
            started = Reader::start_temporary(connection, &name, beginning, &plan.publication, emit_key) => started?,
            never = explain_delay => never,
        };
        Ok(Self {
            name,
            reader,
            acknowledged_at: Instant::now(),
            read_until: Lsn(0),
        })
    }

    /// The records among the next items. There may be none.
    pub(super) async fn next(&mut self, events: &mut Events<'_>) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for item in self.next_items().await? {
            if let Item::Boundary(lsn) = item {
                self.read_until = lsn;
            }
            records.extend(events.take(item).await?);
        }
        Ok(records)
    }

    pub(super) fn has_read(&self, lsn: Lsn) -> bool {
        self.read_until >= lsn
    }

    async fn next_items(&mut self) -> Result<Vec<Item>> {
        self.reader.next().await.map_err(|failure| {
            let fault = match failure {
                ReadFailure::Lost(fault) | ReadFailure::Unsupported(fault) => fault,
                ReadFailure::Undecodable { cause, .. } => Fault::new(FaultKind::Unknown, cause),
            };
            fault.with_fix("Run the command again.")
        })
    }

    /// Lets Postgres forget the WAL that has been read, now or with a later call.
    pub(super) fn release_wal(&mut self) {
        if self.acknowledged_at.elapsed() >= INTERVAL {
            self.reader.acknowledge(self.read_until);
            self.acknowledged_at = Instant::now();
        }
    }

    /// Resolves when the slot keeps more unread WAL than this, or can't be watched.
    pub(super) fn until_too_far_behind<'a>(
        &self,
        connection: &'a Connection,
        limit: u64,
    ) -> impl Future<Output = Fault> + use<'a> {
        let name = self.name.clone();
        async move {
            loop {
                tokio::time::sleep(INTERVAL).await;
                if let Err(fault) = look_after(connection, &name, limit).await {
                    return fault;
                }
            }
        }
    }

    pub(super) async fn close(self) {
        self.reader.close().await;
    }
}

async fn look_after(connection: &Connection, name: &str, limit: u64) -> Result<()> {
    prompt_standbys(connection).await?;
    let lag = Slot::find(connection, name)
        .await?
        .map_or(0, |slot| slot.lag_bytes);
    if lag <= limit {
        return Ok(());
    }
    let what = format!(
        "the tail fell {lag} bytes behind, and stopped so that Postgres need not keep that WAL"
    );
    Err(Fault::new(FaultKind::Refused, what)
        .with_fix("Filter it, send its output to a file, or raise --max-lag-bytes."))
}

/// Fails if the command would take the last slot or walsender, which a relay may need at any moment.
async fn require_room(connection: &Connection) -> Result<()> {
    for (setting, view) in [
        ("max_replication_slots", "pg_replication_slots"),
        ("max_wal_senders", "pg_stat_replication"),
    ] {
        let sql =
            format!("SELECT current_setting('{setting}')::bigint - count(*) AS free FROM {view}");
        let free: i64 = connection.row(&sql, &[]).await?.get("free");
        if free < 2 {
            let what =
                format!("{setting} leaves {free} free, and this command never takes the last one");
            let fix = format!("End any `postrider tail`, or raise {setting} and restart Postgres.");
            return Err(Fault::new(FaultKind::Refused, what).with_fix(fix));
        }
    }
    Ok(())
}
