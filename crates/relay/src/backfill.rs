//! Publishes rows that are still in a table, beside the slot.
//!
//! It needs no leader and moves no checkpoint. The rows are copied into the store, and an engine of its own sends
//! them from there. Its failures become dead letters that hold no key, since its events are late anyway.

mod feed;
mod recipients;

use std::{future::pending, num::NonZeroU32, pin::pin};

use futures_util::TryStreamExt;
use postrider_checkpoint::Checkpoint;
use postrider_delivery::Delivery;
use postrider_engine::{End, Engine, Goal, Source, Start};
use postrider_event::{Audience, BrokerName, Position, Record, Result};
use postrider_outbox::{AfterPublish, Outbox, Plan};
use postrider_postgres::Connection;
use postrider_store::backfill::{self as stored, Backfill, Selection};

use self::{feed::CopyFeed, recipients::Recipients};
use crate::{
    broker_view::BrokerView,
    config::RelayConfig,
    database::{Database, Role},
    dispatcher::Dispatcher,
    driver::{World, drive},
    instruments::{Instruments, wants_notes},
    status::{State, StatusBoard},
};

/// What a backfill is asked to send.
#[derive(Clone, Debug)]
pub struct BackfillRequest {
    /// What an unfinished backfill is recognised by.
    pub selection: Selection,
    /// An SQL condition on the rows.
    pub condition: Option<String>,
    /// The names of the routes to send through, or none for all.
    pub routes: Vec<String>,
    /// The only queue to send to.
    pub queue: Option<String>,
    /// The broker of that queue, where the config leaves a choice.
    pub broker: Option<BrokerName>,
    /// The most messages in a second.
    pub rate: Option<NonZeroU32>,
}

impl BackfillRequest {
    async fn recipients<'a>(&self, config: &'a RelayConfig) -> Result<Recipients<'a>> {
        Recipients::find(
            config,
            &self.routes,
            self.queue.as_deref(),
            self.broker.as_ref(),
        )
        .await
    }
}

/// What one command did, or would do.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Backfilled {
    /// Rows that it read.
    pub rows: u64,
    /// Messages that the broker confirmed.
    pub published: u64,
    /// Messages that became dead letters.
    pub dead_letters: u64,
    /// The rows that earlier commands had sent, if it resumed their backfill.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed_after: Option<u64>,
}

/// Sends the plan's rows that the request selects, oldest first, or the rest of an unfinished backfill of them.
pub async fn backfill(
    config: &RelayConfig,
    plan: &Plan,
    request: &BackfillRequest,
    board: &StatusBoard,
) -> Result<Backfilled> {
    let recipients = request.recipients(config).await?;
    let brokers = config.delivery.only(|broker| recipients.are_on(broker));
    brokers.try_logins().await?;
    let connection = config.source.postgres.connect().await?;
    connection.prefer_indexes().await?;
    let dispatcher = dispatcher(config, plan, &connection).await?;
    let condition = request.condition.as_deref();
    let backfill = Backfill::take(&connection, plan, &request.selection, condition).await?;
    let sent_before = backfill.progress.watermark.ordinal;
    if backfill.is_resumed() {
        tracing::info!(
            id = backfill.id,
            rows_left = backfill.total - sent_before,
            "resuming an unfinished backfill, with the rows as it copied them"
        );
    }

    let is_cleaned = |outbox: &Outbox| outbox.after_publish != AfterPublish::Keep;
    let is_for_all = recipients.audience == Audience::default();
    let mut feed = CopyFeed::new(&connection, &backfill, recipients, request.rate);
    let saver = connection.sibling().await?;
    saver.prefer_indexes().await?;
    let database = Database::new(saver, plan, Role::Backfill(&backfill)).await?;
    let delivery = Delivery::start(&brokers);
    let view = BrokerView::new(config)?;
    let engine = Engine::new(Start {
        limits: config.limits,
        source: Source::Scan,
        goal: Goal::EndOfSource,
        routes: config.routes(),
        routing: config.routing_hash,
        readable_brokers: view.readable(),
        sinks: delivery.sinks().collect(),
        progress: backfill.progress.clone(),
        holds: Vec::new(),
        lists_delivered: is_for_all && plan.outboxes.iter().any(is_cleaned),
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
        End::Finished => {}
        End::Failed(fault) => {
            let id = backfill.id;
            return Err(fault.context(format_args!(
                "backfill {id} is unfinished, and the same command resumes it"
            )));
        }
        end => unreachable!("only a leader ends with {end:?}"),
    }
    stored::remove(&database.session().connection, backfill.id).await?;
    Ok(Backfilled {
        rows: backfill.total - sent_before,
        published: after.published - before.published,
        dead_letters: after.parked - before.parked,
        resumed_after: backfill.is_resumed().then_some(sent_before),
    })
}

/// What a new [`backfill`] would do if the broker took every message. It changes nothing.
pub async fn preview_backfill(
    config: &RelayConfig,
    plan: &Plan,
    request: &BackfillRequest,
) -> Result<Backfilled> {
    let mut recipients = request.recipients(config).await?;
    let connection = config.source.postgres.connect().await?;
    let mut dispatcher = dispatcher(config, plan, &connection).await?;
    let position = Position::before(connection.end_of_wal().await?);
    let mut preview = Backfilled::default();
    let mut dispatches = Vec::new();
    for outbox in &plan.outboxes {
        let reader = connection.sibling().await?;
        let mut scan = outbox.scan(request.condition.clone());
        scan.order = None;
        let mut rows = pin!(scan.rows_from_copy(&reader).await?);
        let relations = outbox.relations();
        while let Some(tuple) = rows.try_next().await? {
            let record = Record {
                relation: relations.of(&tuple).clone(),
                position,
                committed_at: 0,
                xid: None,
                tuple,
            };
            recipients.dispatch(&mut dispatcher, record, &mut dispatches)?;
            preview.rows += 1;
            for dispatch in dispatches.drain(..) {
                match dispatch.message {
                    Ok(_) => preview.published += 1,
                    Err(_) => preview.dead_letters += 1,
                }
            }
        }
    }
    Ok(preview)
}

async fn dispatcher<'a>(
    config: &'a RelayConfig,
    plan: &Plan,
    connection: &Connection,
) -> Result<Dispatcher<'a>> {
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let now = Position::before(connection.end_of_wal().await?);
    Dispatcher::for_plan(config, &checkpoint, plan, now.lsn)
}
