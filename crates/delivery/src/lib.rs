//! Publishes messages to RabbitMQ, and reports one outcome for each.
//!
//! A sink outlasts any outage: it reconnects, and sends again in their first order the messages that
//! it has no answer for. So an outage yields no outcomes, only a [`Link`] that says so.

mod amqp;
mod limits;
mod node;
mod settings;
mod stream;

use std::{sync::Arc, time::Duration};

pub use amqp::{
    Broker, QueueDepth,
    rejected::{ERROR_HEADER, REJECTED_BY_HEADER, ROUTING_KEY_HEADER, Rejected, RejectedMessages},
};
use backon::{BackoffBuilder, ExponentialBuilder};
pub use node::Node;
use postrider_event::{Destination, Fault, Outcome, Publish, Sink, SinkState, StreamAhead, Ticket};
pub use settings::{Binding, QueueConfig, QueueType, Settings, StreamRoute};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

/// News from a sink.
#[derive(Debug)]
pub enum Report {
    /// Outcomes of messages.
    Outcomes(Vec<(Ticket, Outcome)>),
    /// A change of its connection's state.
    Link(Sink, SinkState),
}

/// One sink's ends of the channels to the relay. The relay's window bounds what is in them.
struct Port {
    sink: Sink,
    inbox: mpsc::UnboundedReceiver<Vec<Publish>>,
    reports: mpsc::UnboundedSender<Report>,
    link: Option<SinkState>,
}

impl Port {
    fn report(&self, outcomes: Vec<(Ticket, Outcome)>) {
        if !outcomes.is_empty() {
            let _ = self.reports.send(Report::Outcomes(outcomes));
        }
    }

    fn set_link(&mut self, link: SinkState) {
        if self.link.as_ref() != Some(&link) {
            self.link = Some(link.clone());
            let _ = self.reports.send(Report::Link(self.sink, link));
        }
    }

    /// Reports a lost or refused connection, and waits before the next try.
    async fn back_off(&mut self, fault: Fault, pauses: &mut Pauses) {
        if matches!(self.link, Some(SinkState::Up | SinkState::Blocked(_))) {
            *pauses = Pauses::default();
            let server = if self.sink == Sink::Amqp {
                "rabbitmq"
            } else {
                "rabbitmq_stream"
            };
            metrics::counter!("postrider_reconnects_total", "server" => server).increment(1);
        }
        self.set_link(SinkState::Down(fault));
        pauses.wait().await;
    }
}

/// The growing pauses between attempts to reconnect.
pub struct Pauses(backon::ExponentialBackoff);

impl Default for Pauses {
    fn default() -> Self {
        let (shortest, longest) = (Duration::from_millis(50), Duration::from_millis(1500));
        Self(
            ExponentialBuilder::new()
                .with_min_delay(shortest)
                .with_max_delay(longest)
                .with_jitter()
                .without_max_times()
                .build(),
        )
    }
}

impl Pauses {
    /// Waits out the next pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or_default()).await;
    }
}

/// Whom streams take the relay for.
#[derive(Clone, Debug)]
pub struct Producer {
    /// Begins the names under which streams remember publishing ids.
    pub name: String,
    /// A stream that remembers a higher id than this gets nothing: see [`Delivery::stream_ahead`].
    pub known_until: u64,
    /// Whether Postgres has been started since the name was given, perhaps from a restored disk.
    pub may_be_restored: bool,
}

/// The running sinks. Dropping it closes their sockets.
pub struct Delivery {
    inboxes: Vec<(Sink, mpsc::UnboundedSender<Vec<Publish>>)>,
    reports: mpsc::UnboundedReceiver<Report>,
    stream_ahead: Option<oneshot::Receiver<StreamAhead>>,
    tasks: JoinSet<()>,
}

impl Delivery {
    /// Starts the sinks that the settings call for, for messages without publishing ids.
    pub fn start(settings: &Arc<Settings>) -> Self {
        Self::resume(
            settings,
            Producer {
                name: String::new(),
                known_until: u64::MAX,
                may_be_restored: false,
            },
        )
    }

    /// Starts the sinks for a leader.
    pub fn resume(settings: &Arc<Settings>, producer: Producer) -> Self {
        let (report_ahead, stream_ahead) = oneshot::channel();
        let (send_reports, reports) = mpsc::unbounded_channel();
        let (mut inboxes, mut tasks) = (Vec::new(), JoinSet::new());
        let mut port = |sink| {
            let (send, inbox) = mpsc::unbounded_channel();
            inboxes.push((sink, send));
            Port {
                sink,
                inbox,
                reports: send_reports.clone(),
                link: None,
            }
        };
        if settings.uses_amqp {
            tasks.spawn(amqp::run(settings.clone(), port(Sink::Amqp)));
        }
        if !settings.streams.is_empty() {
            tasks.spawn(stream::run(
                settings.clone(),
                producer,
                report_ahead,
                port(Sink::Stream),
            ));
        }
        Self {
            inboxes,
            reports,
            stream_ahead: Some(stream_ahead),
            tasks,
        }
    }

    /// Resolves if the stream sink has stopped before its first message.
    pub fn stream_ahead(&mut self) -> impl Future<Output = StreamAhead> + use<> {
        let reported = futures_util::future::OptionFuture::from(self.stream_ahead.take());
        async {
            match reported.await {
                Some(Ok(ahead)) => ahead,
                _ => std::future::pending().await,
            }
        }
    }

    /// The sinks that are running.
    pub fn sinks(&self) -> impl Iterator<Item = Sink> {
        self.inboxes.iter().map(|(sink, _)| *sink)
    }

    /// Hands messages to their sinks, which send them in this order.
    pub fn publish(&self, batch: impl Iterator<Item = Publish>) {
        let (amqp, stream): (Vec<_>, Vec<_>) = batch
            .partition(|publish| matches!(publish.message.destination, Destination::Exchange(_)));
        for (wanted, batch) in [(Sink::Amqp, amqp), (Sink::Stream, stream)] {
            if !batch.is_empty()
                && let Some((_, inbox)) = self.inboxes.iter().find(|(sink, _)| *sink == wanted)
            {
                let _ = inbox.send(batch);
            }
        }
    }

    /// The next report. It is safe to cancel.
    pub async fn report(&mut self) -> Option<Report> {
        self.reports.recv().await
    }

    /// Stops the sinks from sending anything more. Their last reports can still be read.
    pub async fn close(&mut self) {
        self.inboxes.clear();
        let polite = async { while self.tasks.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(Duration::from_millis(250), polite).await;
        self.tasks.shutdown().await;
    }
}
