//! One term as leader: from fencing off the last one, to carrying out what the engine ends with.

use std::collections::BTreeMap;

use postrider_admin::{Purpose, adopt_new_tables, can_run};
use postrider_checkpoint::Lease;
use postrider_delivery::{Delivery, Producer, Settings};
use postrider_engine::{
    End, Engine, Goal, Mode, Restarts, Routes, Source, Start, highest_known_id,
};
use postrider_event::{
    BrokerId, Fault, FaultKind, Hold, Lsn, Relation, Result, RouteId, Sink, StreamAhead,
};
use postrider_outbox::{AfterPublish, Plan};
use postrider_postgres::{Connection, within};
use postrider_replication::{slot, storage::overlooks_attach};
use postrider_store::{existing, leader, spool};
use tokio::time::Instant;

use crate::{
    broker_view::BrokerView,
    config::RelayConfig,
    database::{Database, Role},
    dispatcher::Dispatcher,
    driver::{World, drive},
    instruments::{Instruments, wants_notes},
    retention::expire_rows,
    slot_feed::SlotFeed,
    status::StatusBoard,
    stop::{Stop, Wish},
    survey,
    takeover::{Circumstances, STEP_DEADLINE, Taken},
};

/// What the relay does after a term that did not fail.
pub(crate) enum Next {
    Exit,
    StartOver,
    /// It halts, and does not read the slot again until the circumstances change.
    Stuck(Circumstances, Fault),
}

/// What a relay keeps from one of its terms to the next.
pub(crate) struct Leader<'a> {
    config: &'a RelayConfig,
    mode: Mode,
    board: &'a StatusBoard,
    stop: Stop,
    instruments: Instruments,
    view: BrokerView<'a>,
    /// With `--once`, the end of the WAL when the first term began.
    until: Option<Lsn>,
    /// The publishing ids that the last terms found to belong to events in the slot. Each term finds at most one.
    recognised_ids: BTreeMap<BrokerId, u64>,
}

/// What a new leader reads before it begins.
struct Inheritance {
    lease: Lease,
    holds: Vec<Hold>,
    existing_rows: u64,
    /// For each broker, the lowest publishing id in the spool.
    first_spooled: BTreeMap<BrokerId, u64>,
    emitted: Relation,
    end_of_wal: Lsn,
}

impl<'a> Leader<'a> {
    pub(crate) fn new(
        config: &'a RelayConfig,
        mode: Mode,
        board: &'a StatusBoard,
        stop: Stop,
    ) -> Result<Self> {
        Ok(Self {
            view: BrokerView::new(config)?,
            config,
            mode,
            board,
            stop,
            instruments: Instruments::new(config, board),
            until: None,
            recognised_ids: BTreeMap::new(),
        })
    }

    /// After any fault, the database may come back from a restored disk.
    pub(crate) fn forget_recognised_ids(&mut self) {
        self.recognised_ids.clear();
    }

    /// Relays the slot that was just taken.
    pub(crate) async fn lead(
        &mut self,
        connection: Connection,
        taken: Taken,
        restarts: &mut Restarts,
    ) -> Result<Next> {
        let plan = &taken.plan;
        let reader = taken.reader;
        let config = self.config;
        let mut dispatcher =
            Dispatcher::for_plan(config, &taken.checkpoint, plan, reader.end_of_wal)?;
        let take_over = take_over(config, &connection, plan, &mut dispatcher);
        let Some(inheritance) = self.stop.or(take_over).await else {
            return Ok(Next::Exit);
        };
        let inheritance = inheritance?;
        let lease = &inheritance.lease;
        let checkpoint = &lease.checkpoint;
        let source = Source::Slot {
            start_lsn: checkpoint.start_lsn,
            gap_until: checkpoint.gap_until,
            is_misled_by_gap: overlooks_attach(&connection)
                && taken.confirmed < checkpoint.gap_until,
        };
        let role = Role::Leader {
            lease,
            walsender_pid: reader.backend_pid,
        };
        let database = step("taking over", Database::new(connection, plan, role));
        let Some(database) = self.stop.or(database).await else {
            return Ok(Next::Exit);
        };
        let database = database?;
        restarts.handle_started();
        if self.mode == Mode::Once {
            self.until.get_or_insert(inheritance.end_of_wal);
        }

        let producer = |broker: &Settings| {
            self.producer(broker, lease, &inheritance.first_spooled, reader.timeline)
        };
        let delivery = Delivery::resume(&config.delivery, producer);
        let routes = self.view.routes().await;
        let mut engine = self.engine(
            source,
            plan,
            lease,
            inheritance.holds,
            routes.clone(),
            &delivery,
        );
        let session = database.session();
        let restore = |chunk| engine.handle_stored_chunk(&chunk);
        let restore = spool::for_each_outline(&session.connection, &plan.slot, restore);
        let Some(restored) = self.stop.or(restore).await else {
            return Ok(Next::Exit);
        };
        restored?;
        drop(session);
        let mut feed = SlotFeed::new(
            reader,
            &lease.checkpoint,
            inheritance.existing_rows,
            inheritance.emitted,
            self.until,
        );
        let world = World {
            feed: &mut feed,
            dispatcher,
            database: &database,
            delivery,
            view: &self.view,
            instruments: &mut self.instruments,
            board: self.board,
        };
        let began = Instant::now();
        let reconfigure = async {
            tokio::select! {
                () = self.view.regrouping(&routes) => {}
                () = self.stop.clone().wished(Wish::Reload) => {}
            }
        };
        let ending = tokio::select! {
            ending = drive(engine, world, self.stop.clone().wished(Wish::Stop), reconfigure) => ending,
            never = expire_rows(&config.source.postgres, plan) => match never {},
        };
        self.instruments.abandon_messages();

        if ending.end == End::Finished && self.mode == Mode::Once {
            let session = database.session();
            let rest = feed.lay_to_rest(&session.connection, lease, ending.frontier);
            self.stop.or(rest).await;
        }
        if ending.end != End::StoppedUnsaved {
            feed.close().await;
        }
        if let End::Failed(_) = ending.end {
            let inherited = lease.checkpoint.progress.watermark;
            let has_progressed = ending.saved.is_some_and(|saved| saved > inherited);
            restarts.handle_failed_term(began.elapsed(), has_progressed);
        }
        let session = database.session();
        let connection = &session.connection;
        self.conclude(ending.end, connection, plan, lease, taken.circumstances)
            .await
    }

    fn producer(
        &self,
        broker: &Settings,
        lease: &Lease,
        first_spooled: &BTreeMap<BrokerId, u64>,
        timeline: u32,
    ) -> Producer {
        let checkpoint = &lease.checkpoint;
        // Any change to these makes streams take events again, rather than drop them as repeats.
        let mut name = format!(
            "postrider/{}/{}/{timeline}/{:016x}",
            checkpoint.slot, checkpoint.incarnation, self.config.routing_hash
        );
        if !broker.name.is_default() {
            // Two sections may lead to the same stream, which must not take one's messages for the other's.
            name += &format!("/{}", Sink::stream(broker.name.id()));
        }
        let id = broker.name.id();
        let known = highest_known_id(&checkpoint.progress, id, first_spooled.get(&id).copied());
        let recognised = self.recognised_ids.get(&id).copied().unwrap_or_default();
        Producer {
            name,
            known_until: known.max(recognised),
            may_be_restored: checkpoint.was_restarted,
        }
    }

    fn engine(
        &self,
        source: Source,
        plan: &Plan,
        lease: &Lease,
        holds: Vec<Hold>,
        routes: Routes,
        delivery: &Delivery,
    ) -> Engine {
        let checkpoint = &lease.checkpoint;
        let mut outboxes = plan.outboxes.iter();
        Engine::new(Start {
            limits: self.config.limits,
            source,
            goal: self.until.map_or(Goal::Forever, Goal::Until),
            routes,
            routing: self.config.routing_hash,
            readable_brokers: self.view.readable(),
            sinks: delivery.sinks().collect(),
            progress: checkpoint.progress.clone(),
            holds,
            lists_delivered: outboxes.any(|outbox| outbox.after_publish != AfterPublish::Keep),
            keeps_notes: wants_notes(),
        })
    }

    /// Carries out what the engine has ended with. If a stop cuts that short, the next term ends the same way.
    async fn conclude(
        &mut self,
        end: End,
        connection: &Connection,
        plan: &Plan,
        lease: &Lease,
        circumstances: Circumstances,
    ) -> Result<Next> {
        let stop = self.stop.clone();
        if !matches!(end, End::StreamAhead(..)) {
            self.forget_recognised_ids();
        }
        let done = match end {
            End::Finished => return Ok(Next::Exit),
            End::Reconfigure => return Ok(Next::StartOver),
            End::StoppedUnsaved => {
                tracing::warn!(
                    "stopping without a last save, since Postgres does not answer; the latest events will be sent again"
                );
                return Ok(Next::Exit);
            }
            End::Failed(fault) => return Err(fault),
            End::Stuck(fault) => return Ok(Next::Stuck(circumstances, fault)),
            End::Hole(cause) => {
                let record = step("recording a hole", lease.record_hole(connection, &cause));
                stop.or(async { Err(record.await?) }).await
            }
            End::Skip(lsn) => {
                tracing::warn!(%lsn, "skipping WAL that Postgres can't decode, as `reset --accept-gap` allowed");
                stop.or(slot::skip_to(connection, &plan.slot, lsn)).await
            }
            End::Reopen(lsn) => stop.or(slot::skip_to(connection, &plan.slot, lsn)).await,
            End::StreamAhead(broker, ahead) => {
                stop.or(self.reconcile_stream(broker, ahead, connection, plan, lease))
                    .await
            }
        };
        match done {
            Some(done) => done.map(|()| Next::StartOver),
            None => Ok(Next::Exit),
        }
    }

    /// A stream is ahead of the checkpoint after any crash. But if no event in the slot has the id that it saw
    /// last, the events that it has were erased from the database, and it would drop new ones in their place.
    async fn reconcile_stream(
        &mut self,
        broker: BrokerId,
        ahead: StreamAhead,
        connection: &Connection,
        plan: &Plan,
        lease: &Lease,
    ) -> Result<()> {
        let label = self
            .config
            .delivery
            .get(broker)
            .and_then(|settings| settings.label());
        let StreamAhead::At(id) = ahead else {
            tracing::warn!(
                broker = label,
                "Postgres was restarted, so streams get again what was not checkpointed; give the RabbitMQ user read permission on them to avoid that"
            );
            return self.renew(connection, lease).await;
        };
        match survey::has_event_numbered(connection, plan, broker, id).await {
            Ok(true) => {
                self.recognised_ids.insert(broker, id);
                Ok(())
            }
            Ok(false) => {
                tracing::warn!(
                    broker = label,
                    "a stream has events that the database lacks, as after a restore; it gets all from the checkpoint on"
                );
                self.renew(connection, lease).await
            }
            // A standby has taken the slot, and looks for itself.
            Err(fault) if fault.kind == FaultKind::SlotInUse => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    /// Gives every broker's producers new names, under which no id is known yet.
    async fn renew(&mut self, connection: &Connection, lease: &Lease) -> Result<()> {
        self.forget_recognised_ids();
        step("saving the checkpoint", lease.renew(connection)).await
    }
}

/// Fences off the last leader, and reads what it has left.
async fn take_over(
    config: &RelayConfig,
    connection: &Connection,
    plan: &Plan,
    dispatcher: &mut Dispatcher<'_>,
) -> Result<Inheritance> {
    let slot = &plan.slot;
    let fence = async {
        let lease = Lease::take(connection, slot).await?;
        // The last leader could change the checkpoint until it was fenced off.
        can_run(connection, plan, Purpose::Act).await?;
        adopt_new_tables(connection, plan, &lease).await?;
        lease.save_routing(connection, config.routing_hash).await?;
        if let Some(history) = dispatcher.take_changed_history() {
            lease.save_column_history(connection, &history).await?;
        }
        Ok(lease)
    };
    let lease = step("taking over", fence).await?;

    let policies = config.source.router.policies();
    let routes: Vec<RouteId> = policies.map(|route| route.id.clone()).collect();
    loop {
        let replace = leader::replace_bare_names(connection, slot, &routes);
        if step("taking over", replace).await? == 0 {
            break;
        }
    }

    let read = async {
        let mut first_spooled = BTreeMap::new();
        let in_use = config.delivery.in_use();
        for settings in in_use.filter(|settings| !settings.streams.is_empty()) {
            let broker = settings.name.id();
            let first = spool::first_sequence(connection, slot, Sink::stream(broker)).await?;
            first_spooled.extend(first.map(|id| (broker, id)));
        }
        Ok(Inheritance {
            lease,
            holds: leader::holds(connection, slot).await?,
            existing_rows: existing::total(connection, slot).await?,
            first_spooled,
            emitted: Relation::emitted(plan.emitted_source.clone()),
            end_of_wal: connection.end_of_wal().await?,
        })
    };
    step("taking over", read).await
}

fn step<T>(doing: &str, work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
    within(STEP_DEADLINE, doing, work)
}
