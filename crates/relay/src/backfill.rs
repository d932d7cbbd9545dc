//! Publishes rows that are still in a table, through the same core but beside the slot.
//!
//! It needs no leader and moves no checkpoint. Its failures become dead letters that hold no key,
//! since its events are late anyway.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, OptionFuture},
};
use postrider_checkpoint::Checkpoint;
use postrider_delivery::{Delivery, Pauses, Report};
use postrider_event::{Position, Progress, Record, Result, SinkState, Tuple};
use postrider_outbox::{AfterPublish, CopiedRows, Outbox, Plan};
use postrider_postgres::{Connection, redact};
use tokio::time::Instant;

use crate::{
    Dispatcher, Drain, Limits, RelayConfig, StatusBoard, core::Core, dispatcher::Age,
    instruments::Instruments, jobs::BATCH_PATIENCE,
};

/// What a backfill did.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Backfilled {
    /// Rows that matched.
    pub rows: u64,
    /// Messages that the broker confirmed.
    pub published: u64,
    /// Messages that became dead letters.
    pub dead_letters: u64,
}

/// Sends the rows of `outbox` that meet `condition`, oldest first.
pub async fn backfill(
    config: &RelayConfig,
    connection: &Connection,
    plan: &Plan,
    outbox: &Outbox,
    condition: Option<String>,
    board: &StatusBoard,
) -> Result<Backfilled> {
    config.delivery.try_login().await?;
    connection.prefer_indexes().await?;
    let (reader, scan) = (connection.sibling().await?, outbox.scan(condition));
    let CopiedRows { count: total, rows } = scan.rows_from_copy(&reader).await?;
    let mut rows = std::pin::pin!(rows.fuse());

    let first = Position::before(connection.end_of_wal().await?);
    let read_at = std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as i64;
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let mut dispatcher = Dispatcher::for_plan(config, &checkpoint, plan, first.lsn)?;
    let binding = dispatcher.bind(&outbox.table.relation, first.lsn, Age::Current)?;
    let (limits, progress) = (
        Limits {
            max_held: 0,
            ..config.limits
        },
        Progress {
            watermark: first,
            ..Progress::default()
        },
    );
    let mut core = Core::new(
        limits,
        outbox.after_publish != AfterPublish::Keep,
        progress,
        &[],
    );
    let mut delivery = Delivery::start(&config.delivery);
    let mut instruments = Instruments::new(config, board);
    let (started, before, mut dispatches) = (Instant::now(), board.read(), Vec::new());
    let mut saving: Option<LocalBoxFuture<'_, _>> = None;
    let mut admit = |dispatcher: &Dispatcher<'_>, core: &mut Core, tuple: Tuple| {
        let relation = outbox.table.relation.clone();
        let record = Arc::new(Record {
            relation,
            position: core.frontier(),
            committed_at: read_at,
            xid: None,
            tuple,
        });
        dispatcher.dispatch(&binding, &record, &mut dispatches);
        core.handle_event(record, &mut dispatches, false);
    };
    loop {
        while core.has_room()
            && let Some(Some(tuple)) = rows.next().now_or_never()
        {
            admit(&dispatcher, &mut core, tuple?);
        }
        let now = started.elapsed();
        instruments.publish(&mut core, &delivery, now);
        board.write().drain = Some(Drain {
            done: core.frontier().ordinal,
            total,
        });
        if rows.is_done() && core.is_idle() {
            core.hurry();
            if core.is_saved() {
                break;
            }
        }
        if saving.is_none()
            && let Some(save) = core.poll_save(now)
        {
            let labels = dispatcher.labels(&save.letters);
            saving = Some(Box::pin(async move {
                let started = Instant::now();
                let mut pauses = Pauses::default();
                loop {
                    match connection
                        .atomically(postrider_checkpoint::write_outcomes(
                            connection, plan, &save, &labels,
                        ))
                        .await
                    {
                        Err(_) if started.elapsed() < BATCH_PATIENCE && !connection.is_closed() => {
                            pauses.wait().await
                        }
                        ids => {
                            return (
                                save,
                                labels,
                                ids.map_err(|fault| redact(fault, "store dead letters")),
                            );
                        }
                    }
                }
            }));
        }
        let deadline = core
            .next_deadline(now, saving.is_none())
            .unwrap_or(now + Duration::from_secs(1));
        tokio::select! {
            biased;
            Some((save, labels, ids)) = OptionFuture::from(saving.as_mut()) => {
                let ids = ids?;
                saving = None;
                core.handle_saved(&ids);
                instruments.saved(&save, &labels, &ids);
            }
            Some(report) = delivery.report() => match report {
                Report::Outcomes(outcomes) => instruments.settle(&mut core, outcomes, started.elapsed()),
                Report::Link(_, SinkState::Down(fault)) if fault.needs_a_person() => return Err(fault),
                Report::Link(_, SinkState::Down(fault) | SinkState::Blocked(fault)) => tracing::warn!("{fault}"),
                Report::Link(_, SinkState::Up) => {}
            },
            row = rows.next(), if core.has_room() && !rows.is_done() => {
                if let Some(tuple) = row {
                    admit(&dispatcher, &mut core, tuple?);
                }
            }
            () = tokio::time::sleep_until(started + deadline) => {}
        }
    }
    delivery.close().await;
    let after = board.read();
    Ok(Backfilled {
        rows: core.frontier().ordinal,
        published: after.published - before.published,
        dead_letters: after.parked - before.parked,
    })
}
