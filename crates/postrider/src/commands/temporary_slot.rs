//! The tail's own slot, and the care that keeps it from costing the database or the relay anything.

use std::time::{Duration, Instant};

use postrider_event::{Fault, FaultKind, Lsn, ReadFailure, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{
    Item, Reader,
    slot::{Slot, prompt_standbys},
};

use crate::output;

/// How often the slot is moved on, and how often its lag is looked at.
const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct TemporarySlot {
    name: String,
    reader: Reader,
    acknowledged_at: Instant,
}

impl TemporarySlot {
    pub(super) async fn create(connection: &Connection, plan: &Plan) -> Result<Self> {
        require_room(connection).await?;
        let pid: i32 = connection
            .row("SELECT pg_backend_pid() AS pid", &[])
            .await?
            .get("pid");
        let name = format!("postrider_tail_{pid}");
        let emit_key = postrider_checkpoint::emit_key(connection, &plan.slot).await?;
        let explain_delay = async {
            tokio::time::sleep(INTERVAL).await;
            output::note("Waiting for the transactions that are writing now to end.");
            std::future::pending().await
        };
        let reader = tokio::select! {
            started = Reader::start_temporary(connection, &name, &plan.publication, emit_key) => started?,
            never = explain_delay => never,
        };
        Ok(Self {
            name,
            reader,
            acknowledged_at: Instant::now(),
        })
    }

    pub(super) async fn next(&mut self) -> Result<Vec<Item>> {
        self.reader.next().await.map_err(|failure| {
            let fault = match failure {
                ReadFailure::Lost(fault) | ReadFailure::Unsupported(fault) => fault,
                ReadFailure::Undecodable { cause, .. } => Fault::new(FaultKind::Unknown, cause),
            };
            fault.with_fix("Start `postrider tail` again. It shows only what commits from then on.")
        })
    }

    /// Lets Postgres forget the WAL before `lsn`, now or with a later call.
    pub(super) fn pass(&mut self, lsn: Lsn) {
        if self.acknowledged_at.elapsed() >= INTERVAL {
            self.reader.acknowledge(lsn);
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

/// Fails if the tail would take the last slot or walsender, which a relay may need at any moment.
async fn require_room(connection: &Connection) -> Result<()> {
    for (setting, view) in [
        ("max_replication_slots", "pg_replication_slots"),
        ("max_wal_senders", "pg_stat_replication"),
    ] {
        let sql =
            format!("SELECT current_setting('{setting}')::bigint - count(*) AS free FROM {view}");
        let free: i64 = connection.row(&sql, &[]).await?.get("free");
        if free < 2 {
            let what = format!("{setting} leaves {free} free, and a tail never takes the last one");
            let fix = format!("End another tail, or raise {setting} and restart Postgres.");
            return Err(Fault::new(FaultKind::Refused, what).with_fix(fix));
        }
    }
    Ok(())
}
