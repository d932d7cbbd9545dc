//! One spell as the leader, from taking the slot until letting it go. It only moves batches.

use std::{pin::Pin, time::Duration};

use futures_util::future::{LocalBoxFuture, OptionFuture};
use postrider_checkpoint::Annex;
use postrider_delivery::{Delivery, Report};
use postrider_event::{Fault, Lsn, Position, ReadFailure, Result, Sink, SinkState, StreamAhead};
use postrider_replication::Reader;
use tokio::time::Instant;

use crate::{
    Dispatcher, Drain, State, StatusBoard,
    acknowledger::Acknowledger,
    core::{Core, Load, Time},
    instruments::Instruments,
    intake::Intake,
    jobs::{Database, Done, Job},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stop waits for confirms.
const SETTLE_LIMIT: Duration = Duration::from_secs(5);
/// How long messages are nacked, or a job runs, before that counts as being blocked.
const PATIENCE: Duration = Duration::from_secs(3);
/// Letters that are due may all be ones that the core is already working on.
const DUE_RECHECK: Duration = Duration::from_millis(100);

/// Why a term ended without an error of its SQL connection.
pub(crate) enum End {
    /// It was asked to, or `--once` is done.
    Finished,
    /// The replication connection, or with `--once` the broker's set-up, failed.
    Failed(Fault),
    /// The next row in the slot stops it, and would again.
    Stuck(Fault),
    /// Postgres has skipped changes, or can't decode what comes next in the slot. This is the cause.
    Hole(String),
    /// The slot can't be read up to here, which an operator has accepted.
    Skip(Lsn),
    /// A stream is past the checkpoint, or may be. Nothing was sent to streams.
    StreamAhead(StreamAhead),
}

pub(crate) struct Term<'a> {
    pub database: &'a Database<'a>,
    pub core: Core,
    pub intake: Intake,
    pub dispatcher: Dispatcher<'a>,
    pub reader: Reader,
    pub delivery: Delivery,
    pub instruments: &'a mut Instruments,
    pub board: &'a StatusBoard,
    /// With `--once`, where to stop.
    pub until: Option<Lsn>,
    pub existing_rows: u64,
}

/// The driver's own state.
struct Run<'a> {
    started: Instant,
    job: Option<(Time, LocalBoxFuture<'a, Result<Done>>)>,
    next_probe: Time,
    links: Vec<(Sink, Option<SinkState>)>,
    acknowledger: Acknowledger,
    /// Since the last probe.
    has_acknowledged: bool,
    /// The frontier when a probe last found the slot lost.
    slot_lost_at: Option<Position>,
    /// Set once nothing more is read.
    end: Option<End>,
    /// Set once nothing more is published: when to stop waiting for confirms.
    settle_by: Option<Time>,
    last_report: (Time, Load),
}

impl<'a> Term<'a> {
    pub(crate) async fn run(mut self, stop: impl Future<Output = ()>) -> Result<End> {
        let mut run = Run {
            started: Instant::now(),
            job: None,
            next_probe: Time::ZERO,
            links: self.delivery.sinks().map(|sink| (sink, None)).collect(),
            acknowledger: Acknowledger::new(self.database.lease.checkpoint.acknowledgeable()),
            has_acknowledged: false,
            end: None,
            slot_lost_at: None,
            settle_by: None,
            last_report: (Time::ZERO, Load::default()),
        };
        self.relay(&mut run, std::pin::pin!(stop)).await?;
        self.close(&mut run).await?;
        self.reader.close().await;
        Ok(run.end.unwrap_or(End::Finished))
    }

    async fn relay(
        &mut self,
        run: &mut Run<'a>,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<()> {
        let mut stream_ahead = std::pin::pin!(self.delivery.stream_ahead());
        let mut timer = std::pin::pin!(tokio::time::sleep_until(run.started));
        loop {
            let now = run.started.elapsed();
            if run.end.is_none()
                && let Err(end) = self.intake.feed(&mut self.core, &mut self.dispatcher)
            {
                run.end = Some(end);
            }
            self.instruments
                .publish(&mut self.core, &self.delivery, now);
            if self.is_over(run, now) {
                return Ok(());
            }
            if run.job.is_none() {
                run.job = self
                    .next_job(run, now)
                    .map(|job| (now, Box::pin(self.database.run(job)) as _));
            }
            self.report(run, now);

            let probe = if run.job.is_none() {
                run.next_probe
            } else {
                now + PROBE_INTERVAL
            };
            let deadlines = [
                self.core.next_deadline(now, run.job.is_none()),
                run.settle_by,
                Some(probe),
            ];
            let deadline = run.started + deadlines.into_iter().flatten().min().unwrap_or(probe);
            // Waking early is harmless, and cheaper than moving the timer for every batch.
            if timer.is_elapsed() || deadline < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                () = &mut stop, if !matches!(run.end, Some(End::Finished)) => self.wind_down(run, End::Finished),
                Some(done) = OptionFuture::from(run.job.as_mut().map(|(_, job)| job)) => {
                    run.job = None;
                    self.take(done?, run);
                }
                Some(report) = self.delivery.report() => self.hear(report, run),
                items = self.reader.next(), if run.end.is_none() && self.intake.wants_items(&self.core) => match items {
                    Ok(items) => self.intake.add_items(items),
                    Err(fault) => self.stream_failed(run, fault),
                },
                ahead = &mut stream_ahead, if run.settle_by.is_none() => {
                    run.links.retain(|(sink, _)| *sink != Sink::Stream);
                    self.wind_down(run, End::StreamAhead(ahead));
                }
                () = &mut timer => {}
            }
        }
    }

    fn wind_down(&mut self, run: &mut Run<'a>, end: End) {
        self.core.stop();
        run.end = Some(end);
        run.settle_by
            .get_or_insert(run.started.elapsed() + SETTLE_LIMIT);
    }

    fn stream_failed(&mut self, run: &mut Run<'a>, failure: ReadFailure) {
        let checkpoint = &self.database.lease.checkpoint;
        let (cause, transaction) = match failure {
            ReadFailure::Lost(fault) => return self.wind_down(run, End::Failed(fault)),
            ReadFailure::Unsupported(fault) => return self.wind_down(run, End::Stuck(fault)),
            ReadFailure::Undecodable { cause, transaction } => (cause, transaction),
        };
        let (is_accepted, resume_at) = match transaction {
            // Only that transaction is lost. The next commit record starts at least eight bytes on.
            Some(commit) => (commit <= checkpoint.gap_until, Lsn(commit.0 + 8)),
            None => (
                self.core.frontier().lsn < checkpoint.gap_until,
                checkpoint.gap_until,
            ),
        };
        run.end = Some(if is_accepted {
            self.core.handle_boundary(resume_at);
            End::Skip(resume_at)
        } else {
            End::Hole(format!(
                "the slot can't be read any further ({cause}), and a reset skips what Postgres can't decode"
            ))
        });
    }

    fn is_over(&mut self, run: &Run<'a>, now: Time) -> bool {
        if let Some(settle_by) = run.settle_by {
            let may_answer = |(sink, link): &(Sink, Option<SinkState>)| {
                matches!(link, None | Some(SinkState::Up)) && self.core.awaits_answer(*sink)
            };
            return !run.links.iter().any(may_answer) || now >= settle_by;
        }
        let has_read_all = run.end.is_some() || self.intake.has_reached_end(&self.core);
        if !has_read_all || !self.core.is_idle() || run.job.is_some() || self.core.has_due(now) {
            return false;
        }
        self.core.hurry();
        // The first probe finds any requests that were waiting.
        self.core.is_saved() && run.next_probe > Time::ZERO
    }

    fn next_job(&mut self, run: &mut Run<'a>, now: Time) -> Option<Job> {
        if now >= run.next_probe {
            run.next_probe = now + PROBE_INTERVAL;
            self.instruments.flush_log();
            let has_acknowledged = std::mem::take(&mut run.has_acknowledged);
            return Some(Job::Probe {
                has_acknowledged,
                awaited: self.core.poll_awaited(),
            });
        }
        let for_intake = self
            .intake
            .job(&self.core)
            .filter(|_| run.end.is_none() && !self.intake.has_reached_end(&self.core));
        self.core.handle_sinks(
            run.links
                .iter()
                .all(|(_, link)| *link == Some(SinkState::Up)),
        );
        self.save_job(now)
            .or(for_intake)
            .or_else(|| self.core.poll_fetch(now).map(Job::Fetch))
    }

    fn save_job(&mut self, now: Time) -> Option<Job> {
        let save = self.core.poll_save(now)?;
        let labels = self.dispatcher.labels(&save.letters);
        Some(Job::Save(
            save,
            Annex {
                labels,
                column_history: self.dispatcher.take_changed_history(),
            },
        ))
    }

    fn take(&mut self, done: Done, run: &mut Run<'a>) {
        let now = run.started.elapsed();
        let (mut acknowledge, mut due_in) = (None, None);
        match done {
            Done::Saved(save, annex, ids) => {
                self.core.handle_saved(&ids);
                self.instruments.saved(&save, &annex.labels, &ids);
                acknowledge = run
                    .acknowledger
                    .saved(self.database.lease.acknowledgeable(&save.progress));
            }
            Done::Fetched(fetched, next_due) => {
                let routed = fetched.letters.into_iter().map(|letter| {
                    let dispatches =
                        self.dispatcher
                            .replay(&letter.record, &letter.route, &letter.other_routes);
                    (letter, dispatches)
                });
                self.core
                    .handle_fetched(routed.collect(), &fetched.missing, now);
                due_in = next_due.map(|wait| wait.max(DUE_RECHECK));
            }
            Done::Probed {
                slot_holder,
                next_due,
                standbys,
                deleted,
            } => {
                self.core.handle_deleted(deleted.into_iter());
                (acknowledge, due_in) = (run.acknowledger.probed(standbys), next_due);
                // What has already arrived is read first, since it may end in Postgres' own reason.
                let is_lost = run.end.is_none() && slot_holder != Some(self.reader.backend_pid);
                if is_lost && run.slot_lost_at.replace(self.core.frontier()) == run.slot_lost_at {
                    self.wind_down(
                        run,
                        End::Failed(Fault::transient(
                            "the replication connection no longer holds the slot",
                        )),
                    );
                }
            }
            Done::Identified(oid, relation) => self.intake.identified(oid, relation),
            Done::ReadExisting(rows) => self.intake.add_existing(rows, &mut self.core),
        }
        run.has_acknowledged |= acknowledge.is_some_and(|lsn| self.reader.acknowledge(lsn));
        due_in.inspect(|&wait| self.core.handle_due(now + wait));
    }

    fn hear(&mut self, report: Report, run: &mut Run<'a>) {
        match report {
            Report::Outcomes(outcomes) => {
                self.instruments
                    .settle(&mut self.core, outcomes, run.started.elapsed())
            }
            Report::Link(_, SinkState::Down(fault))
                if self.until.is_some() && fault.needs_a_person() =>
            {
                self.wind_down(run, End::Failed(fault));
                run.settle_by = Some(Time::ZERO);
            }
            Report::Link(sink, link) => run
                .links
                .iter_mut()
                .filter(|(known, _)| *known == sink)
                .for_each(|(_, known)| *known = Some(link.clone())),
        }
    }

    /// Makes every outcome durable, after making sure that no more can happen.
    async fn close(&mut self, run: &mut Run<'a>) -> Result<()> {
        self.core.stop();
        self.delivery.close().await;
        while let Some(report) = self.delivery.report().await {
            self.hear(report, run);
        }
        loop {
            let now = run.started.elapsed();
            if run.job.is_none() {
                run.job = self
                    .save_job(now)
                    .map(|job| (now, Box::pin(self.database.run(job)) as _));
            }
            let Some((_, job)) = &mut run.job else { break };
            match tokio::time::timeout(PROBE_INTERVAL, job).await {
                Ok(done) => {
                    run.job = None;
                    self.take(done?, run);
                }
                Err(_) => self.report(run, run.started.elapsed()),
            }
        }
        self.report(run, run.started.elapsed());
        Ok(())
    }

    fn report(&self, run: &mut Run<'a>, now: Time) {
        let load = self.core.load();
        if let Some((state, reason)) = state(run, &load, self.database.obstacle(), now) {
            self.board.enter(state, reason.as_ref());
        }
        let (then, before) = std::mem::replace(&mut run.last_report, (now, load));
        let mut status = self.board.write();
        status.key_wait_seconds += before.waiting_on_keys as f64 * (now - then).as_secs_f64();
        (status.window_messages, status.window_bytes) = (load.messages, load.bytes);
        (status.unconfirmed, status.waiting_on_keys) = (load.unconfirmed, load.waiting_on_keys);
        status.oldest_committed_at = load.oldest_committed_at.or(self.intake.next_committed_at());
        let (began, frontier) = (
            self.database.lease.checkpoint.acknowledgeable(),
            self.core.frontier(),
        );
        status.drain = match self.until {
            _ if self.intake.is_backfilling() => Some(Drain {
                done: frontier.ordinal,
                total: self.existing_rows,
            }),
            Some(until) => Some(Drain {
                done: frontier.lsn.0.saturating_sub(began.0),
                total: until.0.saturating_sub(began.0),
            }),
            None => None,
        };
    }
}

/// None while a sink is making its first connection.
fn state(
    run: &Run<'_>,
    load: &Load,
    obstacle: Option<Fault>,
    now: Time,
) -> Option<(State, Option<Fault>)> {
    if obstacle.is_some() {
        return Some((State::Blocked, obstacle));
    }
    for (_, link) in &run.links {
        match link.as_ref()? {
            SinkState::Up => {}
            SinkState::Down(fault) if !fault.needs_a_person() => {
                return Some((State::Reconnecting, Some(fault.clone())));
            }
            SinkState::Down(fault) | SinkState::Blocked(fault) => {
                return Some((State::Blocked, Some(fault.clone())));
            }
        }
    }
    let lasts = |since: Option<Time>| since.is_some_and(|since| now > since + PATIENCE);
    let (what, fix) = if load.at_max_held {
        (
            "`max_held` dead letters are holding keys",
            "Replay or discard some: see `postrider dlq summary`.",
        )
    } else if lasts(load.refused_since) {
        (
            "RabbitMQ keeps refusing messages, as it does when a queue is full or unavailable",
            "Check the queues' lengths, limits and consumers.",
        )
    } else if lasts(run.job.as_ref().map(|(since, _)| *since)) {
        (
            "Postgres is slow to answer",
            "Check the network, any synchronous standby, and locks on the outbox table.",
        )
    } else {
        return Some((State::Streaming, None));
    };
    Some((State::Blocked, Some(Fault::transient(what).with_fix(fix))))
}
