//! Each thing that happens to a message, as a metric and, where it matters, as a log line.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use metrics::{Counter, Histogram, counter, histogram};
use postrider_delivery::Delivery;
use postrider_engine::Engine;
use postrider_event::{
    Cause, Change, Chunk, Company, EventLabels, LetterId, LetterState, Outcome, Reason, Save,
    Ticket,
};
use postrider_routing::{contract::Contract, imported::IMPORTED};

use crate::{config::RelayConfig, spans::Spans, status::StatusBoard};

/// The bounds of `postrider_commit_to_confirm_seconds`.
pub const LATENCY_BUCKETS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0,
    3600.0,
];

const LOG_PERIOD: Duration = Duration::from_secs(10);
const LOG_LINES_PER_PERIOD: u32 = 10;

pub(crate) struct Instruments {
    board: StatusBoard,
    /// In the order of the routes.
    published: Vec<Published>,
    latency: Histogram,
    spans: Option<Spans>,
    nacks: Counter,
    in_bursts: Counter,
    returns: Counter,
    log_period_start: Instant,
    logged: u32,
    unlogged: u64,
    logged_causes: Vec<&'static str>,
}

/// What the broker has confirmed for one route.
struct Published {
    events: Counter,
    bytes: Counter,
}

/// Whether the log shows what happens to each event.
pub(crate) fn wants_notes() -> bool {
    tracing::enabled!(tracing::Level::DEBUG)
}

fn parked(reason: Reason) -> Counter {
    counter!("postrider_events_parked_total", "reason" => reason.name())
}

fn spooled(cause: Cause) -> Counter {
    counter!("postrider_spool_writes_total", "cause" => cause.name())
}

fn retries(reason: Reason) -> Counter {
    counter!("postrider_retries_total", "reason" => reason.name())
}

pub(crate) fn deprecated(contract: &Contract, table: &str) -> Counter {
    let labels = [
        ("type", contract.kind.clone()),
        ("version", contract.version.to_string()),
        ("table", table.to_owned()),
    ];
    counter!("postrider_deprecated_events_total", &labels)
}

pub(crate) fn reconnects(server: &'static str) -> Counter {
    counter!("postrider_reconnects_total", "server" => server)
}

impl Instruments {
    /// Registers every series at zero.
    pub(crate) fn new(config: &RelayConfig, board: &StatusBoard) -> Self {
        let for_route = |name: &str| {
            let label = [("route", name.to_owned())];
            Published {
                events: counter!("postrider_events_published_total", &label),
                bytes: counter!("postrider_published_bytes_total", &label),
            }
        };
        let by_reason = Reason::ALL
            .into_iter()
            .flat_map(|reason| [parked(reason), retries(reason)]);
        // With several brokers, each sink registers a series that names its own.
        let has_labels = config
            .delivery
            .in_use()
            .any(|settings| settings.is_one_of_several);
        let unlabelled = ["rabbitmq", "rabbitmq_stream"]
            .into_iter()
            .filter(|_| !has_labels);
        let by_server = unlabelled.chain(["postgres"]).map(reconnects);
        for counter in by_reason.chain(by_server).chain(Cause::ALL.map(spooled)) {
            counter.increment(0);
        }
        Self {
            board: board.clone(),
            spans: config
                .tracer
                .clone()
                .map(|tracer| Spans::new(tracer, config.delivery.clone())),
            published: config
                .source
                .router
                .routes()
                .map(|(route, _)| &*route.name)
                .chain([IMPORTED])
                .map(for_route)
                .collect(),
            latency: histogram!("postrider_commit_to_confirm_seconds"),
            in_bursts: counter!("postrider_burst_messages_total"),
            nacks: counter!("postrider_nacks_total"),
            returns: counter!("postrider_returns_total"),
            log_period_start: Instant::now(),
            logged: 0,
            unlogged: 0,
            logged_causes: Vec::new(),
        }
    }

    /// Hands the sinks all that the engine is ready to send.
    pub(crate) fn publish(&mut self, engine: &mut Engine, delivery: &Delivery) {
        let ready = std::iter::from_fn(|| engine.poll_publish()).inspect(|publish| {
            if let Company::Burst(_) = publish.company {
                self.in_bursts.increment(1);
            }
        });
        match &mut self.spans {
            Some(spans) => delivery.publish(ready.map(|publish| spans.start(publish))),
            None => delivery.publish(ready),
        }
    }

    /// For when a term has ended, and its messages' answers will never be heard.
    pub(crate) fn abandon_messages(&mut self) {
        if let Some(spans) = &mut self.spans {
            spans.abandon();
        }
    }

    /// Hands outcomes to the engine, and counts them.
    pub(crate) fn settle(&mut self, engine: &mut Engine, outcomes: Vec<(Ticket, Outcome)>) {
        let clock = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_micros() as i64;
        let mut published = 0;
        for (ticket, outcome) in outcomes {
            if let Some(spans) = &mut self.spans {
                spans.end(ticket, &outcome);
            }
            match &outcome {
                Outcome::Nacked => self.nacks.increment(1),
                Outcome::Failed(failure) if failure.reason == Reason::Unroutable => {
                    self.returns.increment(1)
                }
                Outcome::Failed(_) | Outcome::GivenBack | Outcome::Confirmed => {}
            }
            let Some(confirmed) = engine.handle_outcome(ticket, outcome) else {
                continue;
            };
            let Published { events, bytes } = &self.published[confirmed.route];
            events.increment(1);
            bytes.increment(confirmed.bytes as u64);
            if let Some(committed_at) = confirmed.committed_at {
                self.latency
                    .record((clock - committed_at).max(0) as f64 / 1e6);
            }
            published += 1;
        }
        self.board.write().published += published;
    }

    /// Counts and logs the letters of a durable save.
    pub(crate) fn saved(&mut self, save: &Save, labels: &[EventLabels], ids: &[LetterId]) {
        self.board.write().parked += ids.len() as u64;
        self.flush_log();
        self.count_spooled(&save.spooled);
        for ((letter, event), id) in save.letters.iter().zip(labels).zip(ids) {
            let state = letter.verdict.state;
            let reason = letter.verdict.failure.reason;
            parked(reason).increment(1);
            if state == LetterState::Retrying {
                retries(reason).increment(1);
            }
            if self.logged == LOG_LINES_PER_PERIOD {
                self.unlogged += 1;
                continue;
            }
            self.logged += 1;
            tracing::warn!(
                event_id = event.id,
                correlation_id = event.correlation_id,
                route = letter.route.name(),
                reason = reason.name(),
                state = state.name(),
                "an event was not delivered; see `postrider dlq show {id}`"
            );
        }
        for (_, change) in &save.changes {
            if let Change::Fail(verdict) = change
                && verdict.state == LetterState::Retrying
            {
                retries(verdict.failure.reason).increment(1);
            }
        }
    }

    /// Logs each cause at most once a period, since a busy spool gets many chunks a second.
    fn count_spooled(&mut self, chunks: &[Chunk]) {
        for chunk in chunks {
            let cause = chunk.cause;
            spooled(cause).increment(chunk.messages.len() as u64);
            if chunk.id.number == 0 && !self.logged_causes.contains(&cause.name()) {
                self.logged_causes.push(cause.name());
                tracing::warn!(
                    route = chunk.messages.first().map(|message| message.route.name()),
                    cause = cause.name(),
                    "events are being spooled, because {}; see `postrider status`",
                    cause.explanation()
                );
            }
        }
    }

    /// Once a period, sums up the letters that got no line of their own.
    pub(crate) fn flush_log(&mut self) {
        if self.log_period_start.elapsed() >= LOG_PERIOD {
            if self.unlogged > 0 {
                tracing::warn!(
                    count = self.unlogged,
                    "more events were not delivered; see `postrider dlq summary`"
                );
            }
            self.log_period_start = Instant::now();
            self.logged = 0;
            self.logged_causes.clear();
            self.unlogged = 0;
        }
    }
}
