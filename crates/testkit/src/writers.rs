//! A steady load on the outbox.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::{task::JoinHandle, time::sleep};

use crate::Sql;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// Sessions that keep writing small transactions, through outages, each to keys of its own.
pub struct Writers {
    stop: Arc<AtomicBool>,
    tasks: Vec<JoinHandle<()>>,
}

impl Writers {
    /// Each pauses for `pause` between transactions of 1 to 10 rows, and rolls one in ten back.
    pub fn start(url: &str, writers: u64, pause: Duration) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let spawn = |writer| tokio::spawn(write(url.to_owned(), writer, pause, stop.clone()));
        let tasks = (0..writers).map(spawn).collect();
        Self { stop, tasks }
    }

    /// Lets their last transactions end.
    pub async fn stop(self) -> Result<()> {
        self.stop.store(true, Relaxed);
        futures_util::future::try_join_all(self.tasks).await?;
        Ok(())
    }
}

async fn write(url: String, writer: u64, pause: Duration, stop: Arc<AtomicBool>) {
    let mut random = fastrand::Rng::with_seed(writer);
    let mut session: Option<Sql> = None;
    while !stop.load(Relaxed) {
        let transaction = random_transaction(writer, &mut random);
        if let Some(sql) = &session {
            if sql.run(&transaction).await.is_err() {
                session = None;
            }
        } else {
            session = Sql::connect(&url).await.ok();
        }
        match session {
            Some(_) => sleep(pause).await,
            None => sleep(RECONNECT_PAUSE).await,
        }
    }
}

fn random_transaction(writer: u64, random: &mut fastrand::Rng) -> String {
    let first_key = random.u32(..50);
    let last_row = random.u32(..10);
    let end = match random.u8(..10) {
        0 => "ROLLBACK",
        _ => "COMMIT",
    };
    format!(
        "BEGIN;
        INSERT INTO outbox (aggregate_id, payload)
        SELECT 'w{writer}-' || ({first_key} + n / 2), json_build_object('r', random())
        FROM generate_series(0, {last_row}) n;
        {end}"
    )
}
