//! Starts the sinks, and hands each message to its own.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use postrider_event::{Destination, Protocol, Publish, Result, Sink, StreamAhead};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use crate::{
    amqp::{self, broker::Broker},
    brokers::Brokers,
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
    streams_ahead: Vec<(Sink, oneshot::Receiver<StreamAhead>)>,
    tasks: JoinSet<()>,
}

impl Delivery {
    /// Starts the sinks that the settings call for, for messages without publishing ids.
    pub fn start(brokers: &Brokers) -> Self {
        Self::resume(brokers, |_| Producer {
            name: String::new(),
            known_until: u64::MAX,
            may_be_restored: false,
        })
    }

    /// Starts the sinks for a leader. `producer` is asked for each broker that has streams.
    pub fn resume(brokers: &Brokers, producer: impl Fn(&Settings) -> Producer) -> Self {
        let (send_reports, reports) = mpsc::unbounded_channel();
        let mut delivery = Self {
            inboxes: Vec::new(),
            reports,
            streams_ahead: Vec::new(),
            tasks: JoinSet::new(),
        };
        for settings in brokers.in_use() {
            for sink in settings.sinks() {
                let (sender, inbox) = mpsc::unbounded_channel();
                delivery.inboxes.push((sink, sender));
                let mailbox = Mailbox::new(sink, settings.clone(), inbox, send_reports.clone());
                match sink.protocol {
                    Protocol::Amqp => delivery
                        .tasks
                        .spawn(amqp::sink::run(settings.clone(), mailbox)),
                    Protocol::Stream => {
                        let (report_ahead, ahead) = oneshot::channel();
                        delivery.streams_ahead.push((sink, ahead));
                        let task = stream::sink::run(
                            settings.clone(),
                            producer(settings),
                            report_ahead,
                            mailbox,
                        );
                        delivery.tasks.spawn(task)
                    }
                };
            }
        }
        delivery
    }

    /// Resolves if a stream sink has stopped before its first message.
    pub fn stream_ahead(&mut self) -> impl Future<Output = (Sink, StreamAhead)> + use<> {
        let receivers = std::mem::take(&mut self.streams_ahead).into_iter();
        let mut answers: FuturesUnordered<_> = receivers
            .map(|(sink, receiver)| async move { Some((sink, receiver.await.ok()?)) })
            .collect();
        async move {
            while let Some(answer) = answers.next().await {
                if let Some(ahead) = answer {
                    return ahead;
                }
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
        let mut batches: Vec<Vec<Publish>> = vec![Vec::new(); self.inboxes.len()];
        for publish in batch {
            let wanted = match publish.message.destination {
                Destination::Exchange(_) => Sink::amqp(publish.broker),
                Destination::Stream(_) => Sink::stream(publish.broker),
            };
            if let Some(place) = self.sinks().position(|sink| sink == wanted) {
                batches[place].push(publish);
            }
        }
        for ((_, inbox), batch) in self.inboxes.iter().zip(batches) {
            if !batch.is_empty() {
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
        let all_ended = async { while self.tasks.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, all_ended).await;
        self.tasks.shutdown().await;
    }
}

impl Settings {
    /// Logs in and out again, over each protocol that is in use. A fault says which broker it is about.
    pub async fn try_login(&self) -> Result<()> {
        self.log_in_and_out()
            .await
            .map_err(|fault| self.blame(fault))
    }

    async fn log_in_and_out(&self) -> Result<()> {
        if self.uses_amqp {
            Broker::connect(&self.nodes).await?.close().await;
        }
        if !self.streams.is_empty() {
            stream::client::Client::connect_any(self, 0).await?;
        }
        Ok(())
    }
}
