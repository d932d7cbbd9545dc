use std::{
    any::Any,
    collections::{HashMap, VecDeque},
    convert::Infallible,
    panic::AssertUnwindSafe,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use lapin::{options::BasicQosOptions, types::FieldTable};
use postrider_delivery::{Broker, Node, Pauses};
use postrider_event::{Fault, Sink};
use tokio::sync::Semaphore;
use tokio_postgres::{Client, Statement, Transaction};

use crate::{
    Incoming,
    crashes::{self, CrashNotes, Verdict},
    rejection::reject,
};

/// Why a handler failed.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

const TRIAL_CLAIM: &str =
    "BEGIN; SELECT postrider.inbox_claim('', '', gen_random_uuid()::text); ROLLBACK";
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(60);
/// By then the broker has missed enough heartbeats to close a connection that broke on our side.
const GHOST_LIMIT: Duration = Duration::from_secs(45);

/// Takes each message of a queue into effect exactly once.
///
/// For each message it claims the id in the inbox, runs the handler and commits, all in one
/// transaction, and only then acknowledges. Different keys run concurrently, and one key in order.
/// A handler that keeps failing, panicking or ending the process has its message sent to `<queue>.dlq`,
/// and its key goes on.
///
/// ```no_run
/// # async fn bill() -> Result<(), postrider_client::Fault> {
/// let connect = async || {
///     let (client, connection) = tokio_postgres::connect("postgres://app@localhost/billing", tokio_postgres::NoTls).await?;
///     tokio::spawn(connection);
///     Ok(client)
/// };
/// let consumer = postrider_client::Consumer::new("amqp://localhost", "billing")?;
/// let Err(fault) = consumer.run(connect, async |transaction, order| {
///     transaction.execute("INSERT INTO invoices (order_id) VALUES ($1)", &[&order.key()]).await?;
///     Ok(())
/// }).await;
/// # Err(fault) }
/// ```
pub struct Consumer {
    nodes: Vec<Node>,
    queue: String,
    name: String,
    concurrency: usize,
    max_attempts: u32,
    retry_delay: Duration,
    crash_notes: CrashNotes,
}

/// What the messages of one run share.
struct Workshop<'a, C, H> {
    consumer: &'a Consumer,
    connect: C,
    handler: H,
    permits: Semaphore,
    /// One at a time, since each takes a connection.
    rejecting: Semaphore,
    /// Each with its prepared claim.
    idle: Mutex<Vec<(Client, Statement)>>,
}

enum Attempt {
    Done,
    Failed(String),
    /// The database is to blame, so no attempt is spent.
    Interrupted(tokio_postgres::Error),
}

pub(crate) fn lost(error: lapin::Error) -> Fault {
    Fault::transient(format!("the RabbitMQ connection failed: {error}"))
}

fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

fn describe_panic(panic: &(dyn Any + Send)) -> HandlerError {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let text = formatted.or(panic.downcast_ref::<&str>().copied());
    format!("the handler panicked: {}", text.unwrap_or("no message")).into()
}

async fn consumers(broker: &Broker, queue: &str) -> Option<u32> {
    Some(broker.queue_depth(queue).await.ok()??.consumers)
}

/// The broker may not know yet that our last connection is gone. Until it does, it keeps that connection's
/// messages, and later ones of their keys would overtake them. Returns how many consumers are left.
async fn outwait_last_connection(broker: &Broker, queue: &str, others: Option<u32>) -> Option<u32> {
    let (started, mut now) = (std::time::Instant::now(), consumers(broker, queue).await);
    while others.is_some() && now > others && started.elapsed() < GHOST_LIMIT {
        tracing::info!(
            queue,
            "waiting for the broker to let go of the lost connection"
        );
        tokio::time::sleep(Duration::from_secs(1)).await;
        now = consumers(broker, queue).await;
    }
    now
}

impl Consumer {
    /// For an existing queue. Its name is also the consumer's name in the inbox.
    pub fn new(amqp_url: &str, queue: &str) -> Result<Self, Fault> {
        if !(1..=251).contains(&queue.len()) {
            return Err(Fault::setup(
                "a queue's name must have 1 to 251 bytes, to leave room for .dlq",
                "Shorten it.",
            ));
        }
        let nodes = Node::parse(amqp_url, Sink::Amqp)?;
        Ok(Self {
            nodes,
            queue: queue.into(),
            name: queue.into(),
            concurrency: 8,
            max_attempts: 5,
            retry_delay: Duration::from_secs(1),
            crash_notes: CrashNotes::default(),
        })
    }

    /// Another name in the inbox.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    /// How many handlers, and database connections, there are at a time. The default is 8.
    pub fn concurrency(self, handlers: u8) -> Self {
        Self {
            concurrency: handlers.max(1).into(),
            ..self
        }
    }

    /// How often a message is tried, and the first pause, which doubles. The defaults are 5 and a second.
    pub fn retries(self, max_attempts: u32, retry_delay: Duration) -> Self {
        Self {
            max_attempts,
            retry_delay,
            ..self
        }
    }

    /// Consumes through any outage, and fails only on a fault in the set-up. Dropping it stops it safely.
    pub async fn run<C, H>(&self, connect: C, handler: H) -> Result<Infallible, Fault>
    where
        C: AsyncFn() -> Result<Client, tokio_postgres::Error>,
        H: AsyncFn(&Transaction<'_>, &Incoming) -> Result<(), HandlerError>,
    {
        let workshop = Workshop {
            consumer: self,
            connect,
            handler,
            permits: Semaphore::new(self.concurrency),
            rejecting: Semaphore::new(1),
            idle: Mutex::default(),
        };
        let (mut pauses, mut other_consumers) = (Pauses::default(), None::<u32>);
        loop {
            let Err(fault) = workshop.consume(&mut other_consumers).await;
            if fault.needs_a_person() {
                return Err(fault);
            }
            tracing::warn!(queue = self.queue, "{fault}");
            pauses.wait().await;
        }
    }
}

impl<C, H> Workshop<'_, C, H>
where
    C: AsyncFn() -> Result<Client, tokio_postgres::Error>,
    H: AsyncFn(&Transaction<'_>, &Incoming) -> Result<(), HandlerError>,
{
    /// `other_consumers` is how many the queue had besides this one, when that was last seen.
    async fn consume(&self, other_consumers: &mut Option<u32>) -> Result<Infallible, Fault> {
        // Messages that are taken and given back count against the queue's delivery limit.
        match self.session().await {
            Ok(session) => self.put_away(session),
            Err(error) => self.excuse(error).map(drop)?,
        }
        let Consumer {
            nodes,
            queue,
            concurrency,
            ..
        } = self.consumer;
        let broker = Broker::connect(nodes).await?;
        *other_consumers = outwait_last_connection(&broker, queue, *other_consumers).await;
        let channel = broker.channel().await?;
        let set_prefetch =
            || channel.basic_qos(*concurrency as u16 * 32, BasicQosOptions::default());
        set_prefetch().await.map_err(lost)?;
        let mut deliveries = channel
            .basic_consume(
                queue.as_str().into(),
                "".into(),
                Default::default(),
                FieldTable::default(),
            )
            .await
            .map_err(lost)?;
        // A key is present while one of its messages runs, with those that wait for it.
        let (mut lanes, mut running) = (
            HashMap::<String, VecDeque<Incoming>>::new(),
            FuturesUnordered::new(),
        );
        let mut count_others = std::pin::pin!(async {
            loop {
                tokio::time::sleep(COUNT_INTERVAL).await;
                *other_consumers = consumers(&broker, queue)
                    .await
                    .map(|all| all.saturating_sub(1))
                    .or(*other_consumers);
            }
        });
        // A suspect waits here until nothing runs, and no later message is taken until it is settled.
        let mut next_suspect = None;
        loop {
            if running.is_empty()
                && let Some(suspect) = next_suspect.take()
            {
                self.process_suspect(suspect).await?;
                // The answer shows that the broker has the acknowledgement, which a crash could still lose.
                set_prefetch().await.map_err(lost)?;
            }
            tokio::select! {
                never = &mut count_others => return never,
                Some(finished) = running.next() => {
                    let finished: Incoming = finished?;
                    let Some(key) = finished.key() else { continue };
                    match lanes.get_mut(key).and_then(VecDeque::pop_front) {
                        Some(next) => running.push(self.process(next)),
                        None => drop(lanes.remove(key)),
                    }
                }
                delivery = deliveries.next(), if next_suspect.is_none() => {
                    let message = Incoming(delivery.ok_or_else(|| Fault::transient("the broker cancelled the consumer"))?.map_err(lost)?);
                    if crashes::is_suspect(&message) {
                        next_suspect = Some(message);
                    } else if let Some(waiting) = message.key().and_then(|key| lanes.get_mut(key)) {
                        waiting.push_back(message);
                    } else {
                        lanes.extend(message.key().map(|key| (key.to_owned(), VecDeque::new())));
                        running.push(self.process(message));
                    }
                }
            }
        }
    }

    async fn process_suspect(&self, suspect: Incoming) -> Result<(), Fault> {
        // Without a verdict it runs, which deals with an outage or a bad id as for any other message.
        match self.judge(&suspect).await.unwrap_or(Verdict::MayRun) {
            Verdict::MayRun => self.process(suspect).await.map(drop),
            Verdict::EndsTheProcess => {
                let error =
                    "the consumer's process ended twice while it handled this message alone";
                reject(&self.consumer.nodes, &self.consumer.queue, &suspect, error).await;
                suspect
                    .0
                    .ack(Default::default())
                    .await
                    .map(drop)
                    .map_err(lost)
            }
        }
    }

    async fn judge(&self, suspect: &Incoming) -> Result<Verdict, tokio_postgres::Error> {
        let (mut client, claim) = self.session().await?;
        let verdict = self
            .consumer
            .crash_notes
            .judge(&mut client, &self.consumer.name, suspect)
            .await?;
        self.put_away((client, claim));
        Ok(verdict)
    }

    async fn process(&self, message: Incoming) -> Result<Incoming, Fault> {
        let (mut attempts, mut pauses) = (0, Pauses::default());
        loop {
            match self.attempt(&message).await? {
                Attempt::Done => break,
                Attempt::Interrupted(error) => {
                    tracing::warn!(
                        event_id = message.id(),
                        correlation_id = message.correlation_id(),
                        "can't use the database: {error}"
                    );
                    pauses.wait().await;
                }
                Attempt::Failed(error) if attempts + 1 >= self.consumer.max_attempts => {
                    let _turn = self.rejecting.acquire().await;
                    reject(&self.consumer.nodes, &self.consumer.queue, &message, &error).await;
                    break;
                }
                Attempt::Failed(_) => {
                    tokio::time::sleep(
                        self.consumer
                            .retry_delay
                            .saturating_mul(1 << attempts.min(20))
                            .min(LONGEST_RETRY_DELAY),
                    )
                    .await;
                    attempts += 1;
                }
            }
        }
        message
            .0
            .ack(Default::default())
            .await
            .map(|_| message)
            .map_err(lost)
    }

    async fn session(&self) -> Result<(Client, Statement), tokio_postgres::Error> {
        if let Some(idle) = self
            .idle
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop()
        {
            return Ok(idle);
        }
        let client = (self.connect)().await?;
        client.batch_execute(TRIAL_CLAIM).await?;
        let claim = client
            .prepare("SELECT postrider.inbox_claim($1, $2, $3)")
            .await?;
        Ok((client, claim))
    }

    fn put_away(&self, session: (Client, Statement)) {
        self.idle
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(session);
    }

    async fn attempt(&self, message: &Incoming) -> Result<Attempt, Fault> {
        let _permit = self.permits.acquire().await;
        let (mut client, claim) = match self.session().await {
            Ok(session) => session,
            Err(error) => return self.excuse(error),
        };
        let work = async {
            let transaction = client.transaction().await?;
            if transaction
                .query_one(
                    &claim,
                    &[&self.consumer.name, &message.source(), &message.id()],
                )
                .await?
                .get(0)
            {
                let handling =
                    AssertUnwindSafe(async { (self.handler)(&transaction, message).await });
                handling
                    .catch_unwind()
                    .await
                    .map_err(|panic| describe_panic(&*panic))??;
                // After an error that the handler ignored, COMMIT would roll back without a word.
                transaction.batch_execute("SELECT").await?;
            }
            Result::<(), HandlerError>::Ok(transaction.commit().await?)
        };
        let attempt = match work.await {
            Ok(()) => Attempt::Done,
            // Whether the handler or the database failed shows in whether a claim can still be tried.
            Err(error) => match client.batch_execute(TRIAL_CLAIM).await {
                Ok(()) => Attempt::Failed(describe(&*error)),
                Err(error) => return self.excuse(error),
            },
        };
        self.put_away((client, claim));
        Ok(attempt)
    }

    fn excuse(&self, error: tokio_postgres::Error) -> Result<Attempt, Fault> {
        match error.code().map(|code| code.code()) {
            Some("3F000" | "42883" | "42501") => Err(Fault::setup(
                format!("can't use the inbox: {}", describe(&error)),
                "Run `postrider setup --inbox` on this database, and grant EXECUTE on postrider.inbox_claim.",
            )),
            _ => Ok(Attempt::Interrupted(error)),
        }
    }
}
