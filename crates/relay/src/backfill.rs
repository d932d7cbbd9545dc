//! Publishes rows that are still in a table, beside the slot.
//!
//! It needs no leader and moves no checkpoint. Its failures become dead letters that hold no key,
//! since its events are late anyway.

use std::{future::pending, pin::pin, time::UNIX_EPOCH};

use postrider_checkpoint::Checkpoint;
use postrider_delivery::Delivery;
use postrider_engine::{End, Engine, Goal, Source, Start};
use postrider_event::{Position, Progress, Result};
use postrider_outbox::{AfterPublish, CopiedRows, Outbox, Plan};

use crate::{
    broker_view::BrokerView,
    config::RelayConfig,
    database::{Database, Role},
    dispatcher::{Age, Dispatcher},
    driver::{World, drive},
    instruments::{Instruments, wants_notes},
    scan_feed::ScanFeed,
    status::{State, StatusBoard},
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
    plan: &Plan,
    outbox: &Outbox,
    condition: Option<String>,
    board: &StatusBoard,
) -> Result<Backfilled> {
    config.delivery.try_login().await?;
    let connection = config.source.postgres.connect().await?;
    connection.prefer_indexes().await?;
    let scan_connection = connection.sibling().await?;
    let scan = outbox.scan(condition);
    let CopiedRows { count, rows } = scan.rows_from_copy(&scan_connection).await?;

    let first = Position::before(connection.end_of_wal().await?);
    let checkpoint = Checkpoint::require(&connection, &plan.slot).await?;
    let mut dispatcher = Dispatcher::for_plan(config, &checkpoint, plan, first.lsn)?;
    let relation = &outbox.table.relation;
    let mut feed = ScanFeed {
        rows: pin!(rows),
        received: None,
        total: count,
        relation: relation.clone(),
        binding: dispatcher.bind(relation, first.lsn, Age::Current)?,
        read_at: UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64,
    };
    let database = Database::new(connection, plan, Role::Backfill).await?;
    let delivery = Delivery::start(&config.delivery);
    let view = BrokerView::new(config)?;
    let engine = Engine::new(Start {
        limits: config.limits,
        source: Source::Scan,
        goal: Goal::EndOfSource,
        routes: config.routes(),
        routing: config.routing_hash,
        can_read_broker: view.is_possible(),
        sinks: delivery.sinks().collect(),
        progress: Progress {
            watermark: first,
            ..Progress::default()
        },
        holds: Vec::new(),
        lists_delivered: outbox.after_publish != AfterPublish::Keep,
        keeps_notes: wants_notes(),
    });
    let world = World {
        feed: &mut feed,
        dispatcher,
        database: &database,
        delivery,
        view: &view,
        instruments: &mut Instruments::new(config, board),
        board,
    };

    // Only trouble, and its end, are worth a line in a command's output.
    board.write().state = State::Streaming;
    let before = board.read();
    let ending = drive(engine, world, pending(), pending()).await;
    let after = board.read();
    match ending.end {
        End::Finished => Ok(Backfilled {
            rows: ending.frontier.ordinal,
            published: after.published - before.published,
            dead_letters: after.parked - before.parked,
        }),
        End::Failed(fault) => Err(fault),
        end => unreachable!("only a leader ends with {end:?}"),
    }
}
