//! The sink for streams and super streams.
//!
//! The broker confirms and drops any publishing id at or below a producer's last one. So messages
//! are written strictly in the order given, and any error ends the whole session. The next session
//! starts again from the oldest message that has no confirm.

use std::{sync::Arc, time::Duration};

use postrider_event::{Destination, Fault, FaultKind, Publish, Result, SinkState, StreamAhead};
use rabbitmq_stream_protocol::ResponseKind;
use tokio::sync::{mpsc, oneshot};

use super::{
    codec::unexpected_answer,
    connection::{Connection, Received},
    layout::{Discovery, Layout, PublisherId},
    publish_frames::PublishFrames,
    publisher::InFlight,
};
use crate::{mailbox::Mailbox, settings::Settings};

/// After this long without a confirm, the sink reports that it is blocked.
const SLOW_CONFIRM: Duration = Duration::from_secs(5);
/// This is longer than for AMQP, because an alarm shows here only as a lack of confirms.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(60);

/// Whom streams take the relay for.
#[derive(Clone, Debug)]
pub struct Producer {
    /// Begins the names under which streams remember publishing ids.
    pub name: String,
    /// If a stream remembers a higher id than this, nothing is sent: see `Delivery::stream_ahead`.
    pub known_until: u64,
    /// Whether Postgres has been started since the name was given, perhaps from a restored disk.
    pub may_be_restored: bool,
}

impl Producer {
    /// Why new events might be dropped as repeats, given the highest id that the streams remember.
    fn stream_ahead(&self, highest_id: Option<u64>) -> Option<StreamAhead> {
        match highest_id {
            Some(id) if id > self.known_until => Some(StreamAhead::At(id)),
            None if self.may_be_restored => Some(StreamAhead::Unknown),
            _ => None,
        }
    }
}

/// Publishes, in one session after another, until the mailbox is closed or a stream is ahead.
pub(crate) async fn run(
    settings: Arc<Settings>,
    producer: Producer,
    report_ahead: oneshot::Sender<StreamAhead>,
    mut mailbox: Mailbox,
) {
    let mut report_ahead = Some(report_ahead);
    let mut unconfirmed = Vec::new();
    for first_node in 0.. {
        let fault = match Discovery::run(&settings, &producer.name, first_node).await {
            Err(fault) => fault,
            Ok(discovery) => {
                // Only the first session checks, since later ones find the ids that it published.
                if let Some(report) = report_ahead.take()
                    && let Some(ahead) = producer.stream_ahead(discovery.highest_id)
                {
                    let _ = report.send(ahead);
                    return;
                }
                let mut session = Session::new(discovery, &settings);
                let Err(fault) = session.publish(&mut mailbox, unconfirmed).await else {
                    return;
                };
                unconfirmed = session.into_unconfirmed();
                fault
            }
        };
        mailbox.back_off(fault).await;
        if mailbox.inbox.is_closed() {
            return;
        }
    }
}

struct Session {
    layout: Layout,
    connections: Vec<Connection>,
    received: mpsc::UnboundedReceiver<Received>,
    frame_max: usize,
    next_number: u64,
}

impl Session {
    fn new(discovery: Discovery, settings: &Settings) -> Self {
        let (sender, received) = mpsc::unbounded_channel();
        let mut connections = Vec::new();
        for (number, client) in discovery.clients.into_iter().enumerate() {
            connections.push(Connection::new(client, number, sender.clone()));
        }
        Self {
            layout: discovery.layout,
            connections,
            received,
            frame_max: settings.stream_frame_max as usize,
            next_number: 0,
        }
    }

    /// Publishes until the mailbox is closed, or the session must be replaced.
    async fn publish(&mut self, mailbox: &mut Mailbox, unconfirmed: Vec<Publish>) -> Result<()> {
        if unconfirmed.is_empty() {
            mailbox.report_state(SinkState::Up);
        }
        self.send(unconfirmed);
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                biased;
                Some(received) = self.received.recv() => self.receive(received, mailbox)?,
                batch = mailbox.inbox.recv() => match batch {
                    Some(batch) => self.send(batch),
                    None => return Ok(()),
                },
                _ = ticks.tick() => {
                    // Only a confirm ends an outage, so a tick never reports that the sink is up.
                    let state = self.state()?;
                    if state != SinkState::Up {
                        mailbox.report_state(state);
                    }
                }
            }
        }
    }

    fn receive(&mut self, received: Received, mailbox: &mut Mailbox) -> Result<()> {
        match received.response? {
            ResponseKind::PublishConfirm(confirm) => {
                let id = PublisherId {
                    connection: received.connection,
                    id: confirm.publisher_id,
                };
                let publisher = self.layout.publisher(id).ok_or_else(unexpected_answer)?;
                mailbox.report_outcomes(publisher.confirm(&confirm.publishing_ids));
                mailbox.report_state(self.state()?);
                Ok(())
            }
            ResponseKind::PublishError(_) | ResponseKind::MetadataUpdate(_) => {
                let what = "a stream was deleted, or its leader has moved";
                Err(Fault::new(FaultKind::ConnectionLost, what))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the session must be replaced.
    fn state(&mut self) -> Result<SinkState> {
        // The longest wait counts, or confirms from other streams would hide one that is stuck.
        let publishers = self.layout.publishers();
        let waits = publishers.filter_map(|publisher| publisher.waiting_since());
        let waited = waits.min().map_or(Duration::ZERO, |since| since.elapsed());
        if waited <= SLOW_CONFIRM {
            return Ok(SinkState::Up);
        }
        let what = "RabbitMQ is not confirming stream messages";
        let fault = Fault::new(FaultKind::Pushback, what).with_fix(
            "Check the broker's alarms, and that each stream has a majority of its members up.",
        );
        if waited > CONFIRM_TIMEOUT {
            return Err(fault);
        }
        Ok(SinkState::Blocked(fault))
    }

    fn send(&mut self, batch: Vec<Publish>) {
        let mut addressed = Vec::with_capacity(batch.len());
        for publish in batch {
            let Destination::Stream(route) = publish.message.destination else {
                unreachable!("exchanges have their own sink")
            };
            let target = self.layout.target(route, &publish);
            let number = self.next_number;
            self.next_number += 1;
            addressed.push((target, InFlight { number, publish }));
        }
        // Each stream's messages go together, so that frames are few and full. The sort is stable.
        addressed.sort_by_key(|(target, _)| target.stream);

        let mut frames = Vec::new();
        for connection in &self.connections {
            frames.push(PublishFrames::new(connection.dialect, self.frame_max));
        }
        for (target, in_flight) in addressed {
            let PublisherId { connection, id } = target.publisher;
            frames[connection].add(id, in_flight.publishing_id(), &in_flight.publish.message);
            self.layout
                .publisher(target.publisher)
                .expect("a target's publisher is declared")
                .push(in_flight);
        }
        for (connection, frames) in self.connections.iter().zip(frames) {
            connection.write(frames.into_bytes());
        }
    }

    /// The messages without a confirm, in the order given.
    fn into_unconfirmed(mut self) -> Vec<Publish> {
        let mut unconfirmed = Vec::new();
        for publisher in self.layout.publishers() {
            unconfirmed.extend(publisher.take_all());
        }
        unconfirmed.sort_by_key(|in_flight| in_flight.number);
        let in_order = unconfirmed.into_iter();
        in_order.map(|in_flight| in_flight.publish).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_ahead_if_it_has_an_unknown_id_or_will_not_tell_after_a_restore() {
        let mut producer = Producer {
            name: "shop".into(),
            known_until: 10,
            may_be_restored: false,
        };
        assert_eq!(producer.stream_ahead(Some(10)), None);
        assert_eq!(producer.stream_ahead(Some(11)), Some(StreamAhead::At(11)));
        assert_eq!(producer.stream_ahead(None), None);
        producer.may_be_restored = true;
        assert_eq!(producer.stream_ahead(None), Some(StreamAhead::Unknown));
    }
}
