//! Starts the sinks, and hands each message to its own.

use std::{sync::Arc, time::Duration};

use postrider_event::{Destination, Publish, Result, Sink, StreamAhead};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use crate::{
    amqp::{self, broker::Broker},
    mailbox::{Mailbox, Report},
    settings::Settings,
    stream::{self, sink::Producer},
};

/// How long sinks get to close their connections in order.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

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
        let unnamed = Producer {
            name: String::new(),
            known_until: u64::MAX,
            may_be_restored: false,
        };
        Self::resume(settings, unnamed)
    }

    /// Starts the sinks for a leader.
    pub fn resume(settings: &Arc<Settings>, producer: Producer) -> Self {
        let (report_ahead, stream_ahead) = oneshot::channel();
        let (send_reports, reports) = mpsc::unbounded_channel();
        let mut inboxes = Vec::new();
        let mut open_mailbox = |sink| {
            let (sender, inbox) = mpsc::unbounded_channel();
            inboxes.push((sink, sender));
            Mailbox::new(sink, inbox, send_reports.clone())
        };
        let mut tasks = JoinSet::new();
        if settings.uses_amqp {
            tasks.spawn(amqp::sink::run(settings.clone(), open_mailbox(Sink::Amqp)));
        }
        if !settings.streams.is_empty() {
            let mailbox = open_mailbox(Sink::Stream);
            let sink = stream::sink::run(settings.clone(), producer, report_ahead, mailbox);
            tasks.spawn(sink);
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
        let receiver = self.stream_ahead.take();
        async {
            if let Some(receiver) = receiver
                && let Ok(ahead) = receiver.await
            {
                return ahead;
            }
            std::future::pending().await
        }
    }

    /// The sinks that are running.
    pub fn sinks(&self) -> impl Iterator<Item = Sink> {
        self.inboxes.iter().map(|(sink, _)| *sink)
    }

    /// Hands messages to their sinks, which send them in this order.
    pub fn publish(&self, batch: impl Iterator<Item = Publish>) {
        let mut for_exchanges = Vec::new();
        let mut for_streams = Vec::new();
        for publish in batch {
            match publish.message.destination {
                Destination::Exchange(_) => for_exchanges.push(publish),
                Destination::Stream(_) => for_streams.push(publish),
            }
        }
        self.send_to(Sink::Amqp, for_exchanges);
        self.send_to(Sink::Stream, for_streams);
    }

    fn send_to(&self, wanted: Sink, batch: Vec<Publish>) {
        if !batch.is_empty()
            && let Some((_, inbox)) = self.inboxes.iter().find(|(sink, _)| *sink == wanted)
        {
            let _ = inbox.send(batch);
        }
    }

    /// The next report. It is safe to cancel.
    pub async fn report(&mut self) -> Option<Report> {
        self.reports.recv().await
    }

    /// Stops the sinks from sending anything more. Their last reports can still be read.
    pub async fn close(&mut self) {
        self.inboxes.clear();
        let all_ended = async { while self.tasks.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, all_ended).await;
        self.tasks.shutdown().await;
    }
}

impl Settings {
    /// Logs in and out again, over each protocol that is in use.
    pub async fn try_login(&self) -> Result<()> {
        if self.uses_amqp {
            Broker::connect(&self.nodes).await?.close().await;
        }
        if !self.streams.is_empty() {
            stream::client::Client::connect_any(self, 0).await?;
        }
        Ok(())
    }
}
