//! Publishes without the relay, and stores an event only if that fails.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use postrider_delivery::{Brokers, Delivery, Node, Report, Settings};
use postrider_event::{
    BrokerId, Company, Fault, Message, Outcome, Position, Protocol, Publish, Record, Relation,
    SinkState, Ticket,
};
use postrider_routing::{Binding, Router, TableConfig, Target};
use tokio::sync::{mpsc, oneshot};
use tokio_postgres::{GenericClient, types::Type};

use crate::{Event, event::ARGUMENTS};

/// Which way an event went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// The broker confirmed it.
    Direct,
    /// It is stored, and the relay sends it.
    Stored,
}

enum Request {
    Publish(Arc<Message>, oneshot::Sender<Result<(), String>>),
    /// A caller's deadline has passed.
    TooSlow,
}

/// Publishes directly, as the relay's default route would, and stores only what fails.
///
/// **It is not atomic with your data.** A crash after your commit and before [`Self::send`] returns
/// loses the event, and events have no order. [`Event::emit`] has neither weakness.
///
/// It counts `postrider_half_outbox_sends_total{way="direct"|"stored"}` through the `metrics` crate.
pub struct HalfOutbox {
    requests: mpsc::UnboundedSender<Request>,
    brokers: Brokers,
    router: Router,
    relation: Arc<Relation>,
    binding: Binding,
    deadline: Duration,
    slot: Option<String>,
}

impl HalfOutbox {
    /// Connects in the background, so it works while the broker is down. `source` becomes the `app_id`.
    /// It must be called inside a tokio runtime.
    pub fn new(amqp_url: &str, source: &str) -> Result<Self, Fault> {
        let router = Router::new(&[])?;
        let relation = Arc::new(Relation::emitted(source.into()));
        let exchanges = router.routes().filter_map(|(_, target)| match target {
            Target::Exchange(name, kind) => Some((name.clone(), kind.map(|kind| kind.name()))),
            _ => None,
        });
        let brokers = Brokers::new([Settings {
            nodes: Node::parse(amqp_url, Protocol::Amqp)?,
            uses_amqp: true,
            exchanges: exchanges.collect(),
            ..Settings::default()
        }]);
        let (requests, received) = mpsc::unbounded_channel();
        tokio::spawn(serve_requests(Delivery::start(&brokers), received));
        let binding = Binding::new(relation.clone(), &TableConfig::default())?;
        Ok(Self {
            requests,
            brokers,
            router,
            relation,
            binding,
            deadline: Duration::from_secs(2),
            slot: None,
        })
    }

    /// How long to wait for a confirm. The default is two seconds.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The relay that retries stored events, in a database that has several.
    pub fn slot(self, slot: impl Into<String>) -> Self {
        Self {
            slot: Some(slot.into()),
            ..self
        }
    }

    /// Publishes the event, or else stores it through `database`. Call it after your commit. An error
    /// means that neither worked.
    ///
    /// An event with an [`Event::deliver_at`] is always left to the relay, as by [`Event::emit`].
    pub async fn send(
        &self,
        database: &impl GenericClient,
        event: &Event,
    ) -> Result<Sent, tokio_postgres::Error> {
        let sent = if event.is_scheduled() {
            event.emit_to(database, self.slot.as_deref()).await?;
            Sent::Stored
        } else if let Err(error) = self.publish(event).await {
            self.store(database, event, &error).await?;
            Sent::Stored
        } else {
            Sent::Direct
        };
        let way = match sent {
            Sent::Direct => "direct",
            Sent::Stored => "stored",
        };
        metrics::counter!("postrider_half_outbox_sends_total", "way" => way).increment(1);
        Ok(sent)
    }

    async fn store(
        &self,
        database: &impl GenericClient,
        event: &Event,
        error: &str,
    ) -> Result<(), tokio_postgres::Error> {
        let mut parameters = event.parameters();
        parameters.push((&self.slot, Type::TEXT));
        parameters.push((&self.relation.source, Type::TEXT));
        parameters.push((&error, Type::TEXT));
        let sql = format!(
            "SELECT postrider.store_failed({ARGUMENTS}, slot => $11, source => $12, error => $13)"
        );
        database.query_typed(&sql, &parameters).await?;
        Ok(())
    }

    async fn publish(&self, event: &Event) -> Result<(), String> {
        let committed_at = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let record = Record {
            relation: self.relation.clone(),
            position: Position::default(),
            committed_at,
            xid: None,
            tuple: event.tuple(),
        };
        let mut dispatches = Vec::new();
        self.router
            .route(&self.binding, &Arc::new(record), &mut dispatches);
        self.brokers.judge(&mut dispatches);
        let dispatch = dispatches.remove(0);
        let message = dispatch.message.map_err(|failure| failure.detail)?;
        let (answer, answered) = oneshot::channel();
        let _ = self.requests.send(Request::Publish(message, answer));
        match tokio::time::timeout(self.deadline, answered).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err("the broker is down, blocked or slow".into()),
            Err(_) => {
                let _ = self.requests.send(Request::TooSlow);
                Err("the broker did not confirm it in time".into())
            }
        }
    }
}

/// Publishes what callers ask for. While the broker is known to be in trouble, it drops their answer
/// channels, so that they store their events without waiting for the deadline.
async fn serve_requests(mut delivery: Delivery, mut requests: mpsc::UnboundedReceiver<Request>) {
    let mut waiting = HashMap::new();
    let mut next_ticket = 0;
    let mut in_trouble = false;
    loop {
        tokio::select! {
            request = requests.recv() => match request {
                None => return delivery.close().await,
                Some(Request::TooSlow) => in_trouble |= !waiting.is_empty(),
                Some(Request::Publish(..)) if in_trouble => {}
                Some(Request::Publish(message, answer)) => {
                    next_ticket += 1;
                    let ticket = Ticket(next_ticket);
                    waiting.insert(ticket, answer);
                    delivery.publish(std::iter::once(Publish {
                        ticket,
                        broker: BrokerId::DEFAULT,
                        message,
                        sequence: None,
                        is_replay: true,
                        company: Company::Any,
                    }));
                }
            },
            Some(report) = delivery.report() => match report {
                Report::State(_, state) => in_trouble = state != SinkState::Up,
                Report::Outcomes(outcomes) => {
                    in_trouble = false;
                    for (ticket, outcome) in outcomes {
                        let result = match outcome {
                            Outcome::Confirmed => Ok(()),
                            Outcome::Nacked | Outcome::GivenBack => Err("the broker refused it".into()),
                            Outcome::Failed(failure) => Err(failure.detail),
                        };
                        if let Some(answer) = waiting.remove(&ticket) {
                            // The caller may have stopped waiting.
                            let _ = answer.send(result);
                        }
                    }
                }
            },
        }
        if in_trouble {
            waiting.clear();
        }
    }
}
