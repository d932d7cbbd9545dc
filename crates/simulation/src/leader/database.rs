//! Carries out a leader's requests on the model Postgres, and hands the answers back.

use std::sync::Arc;

use postrider_engine::{DatabaseFailure, DatabaseRequest};
use postrider_event::{Dispatch, Fault, FaultKind, LetterId, Record, Save};

use super::{Answer, Exchange, Leader};
use crate::world::World;

impl Leader {
    pub(super) fn use_database(&mut self, world: &mut World) -> bool {
        match std::mem::replace(&mut self.exchange, Exchange::Idle) {
            Exchange::Asked { request, done_at } if done_at <= world.now => {
                let answer = self.execute(&request, world).unwrap_or_else(|fault| {
                    self.is_doomed |= matches!(fault.kind, FaultKind::Hole | FaultKind::Superseded);
                    Answer::Failed(DatabaseFailure::Request(fault))
                });
                self.exchange = Exchange::Answered(answer);
                true
            }
            Exchange::Answered(answer) => {
                self.take_answer(answer, world);
                true
            }
            waiting => {
                self.exchange = waiting;
                false
            }
        }
    }

    fn execute(&self, request: &DatabaseRequest, world: &mut World) -> Result<Answer, Fault> {
        match request {
            DatabaseRequest::Save(save) => Ok(Answer::Saved {
                ids: self.save(save, world)?,
                adds_rows: save.adds_rows(),
            }),
            DatabaseRequest::Fetch(_) if world.one_in(20) => {
                Ok(Answer::Fetched(world.postgres.fetch_nothing(world.now)))
            }
            DatabaseRequest::Fetch(fetch) => {
                let found = world.postgres.fetch(self.epoch, fetch, world.now)?;
                Ok(Answer::Fetched(found))
            }
            DatabaseRequest::Unspool(wanted) => {
                world.postgres.check_epoch(self.epoch)?;
                Ok(Answer::Chunks(world.postgres.spool.fetch(wanted)))
            }
            DatabaseRequest::LoadDue(wanted) => {
                let found = world.postgres.scheduled.load_due(wanted, world.now);
                if !found.events.is_empty() {
                    world.postgres.check_epoch(self.epoch)?;
                }
                Ok(Answer::Due(found))
            }
            DatabaseRequest::Probe(probe) => {
                world.postgres.check_for_hole()?;
                let probed = world
                    .postgres
                    .probe(self.epoch, probe, &world.wal, world.now);
                Ok(Answer::Probed(probed))
            }
            DatabaseRequest::SourceQuestion => unreachable!("the model slot asks nothing"),
        }
    }

    fn save(&self, save: &Save, world: &mut World) -> Result<Vec<LetterId>, Fault> {
        world.postgres.check_for_hole()?;
        world.postgres.check_epoch(self.epoch)?;
        if let Some(kind) = world.save_fault {
            return Err(Fault::new(kind, "the save fails"));
        }
        let config = self.launch.config;
        let ids = world.postgres.save(save, config, &world.wal, world.now);
        world.trace(format_args!(
            "postgres: saves {:?}, new letters {ids:?}, changes {:?}, chunks {:?}, removals {:?}",
            save.progress.watermark,
            save.changes,
            Vec::from_iter(save.spooled.iter().map(|chunk| (chunk.id, chunk.cause))),
            save.unspooled
        ));
        world
            .postgres
            .check_nothing_is_lost(&world.wal, &world.audit);
        let holds = world.postgres.holds().count();
        let limits = self.launch.limits;
        let shares = if limits.max_spool_bytes == 0 { 1 } else { 2 };
        assert!(
            holds <= limits.max_held * shares,
            "P6: {holds} letters hold keys"
        );
        Ok(ids)
    }

    fn take_answer(&mut self, answer: Answer, world: &World) {
        let failing_since = self.failing_since.take();
        let route_stored = |record: &Arc<Record>, dispatches: &mut Vec<Dispatch>| {
            let event = world.wal.event_at(record.position);
            self.sinks.nack_budget.forget(event);
            dispatches.extend(world.wal.route(event, None, self.launch.config));
        };
        match answer {
            Answer::Saved { ids, .. } => self.engine.handle_saved(&ids),
            Answer::Probed(probed) => self.engine.handle_probed(probed),
            Answer::Chunks(chunks) => self.engine.handle_chunks(chunks, route_stored),
            Answer::Due(found) => self.engine.handle_due(found, route_stored),
            Answer::Fetched(found) => {
                let route = |(letter, event, replayed)| {
                    let dispatches = world.wal.route(event, Some(replayed), self.launch.config);
                    (letter, dispatches)
                };
                let letters = found.letters.into_iter().map(route).collect();
                self.engine
                    .handle_fetched(letters, &found.missing, found.next_due);
            }
            Answer::Failed(failure) => {
                world.trace(format_args!("leader {}: {failure:?}", self.epoch));
                self.failing_since = failing_since.or(Some(world.now));
                self.engine.handle_database_failure(failure);
            }
        }
    }
}
