//! The sink for streams and super streams.
//!
//! The broker confirms and drops any publishing id at or below a producer's last one. So messages are
//! written strictly in the order given, and any error ends the whole session: the next one starts
//! again from the oldest message that has no confirm.

use std::{sync::Arc, time::Duration};

use postrider_event::{Destination, Fault, Outcome, Publish, Result, SinkState, StreamAhead};
use rabbitmq_stream_protocol::ResponseKind;
use tokio::sync::oneshot;

use super::{encode::Frames, layout::Layout};
use crate::{mailbox::Mailbox, settings::Settings};

const SLOW_CONFIRM: Duration = Duration::from_secs(5);
/// Longer than for AMQP: an alarm is not announced here, and only shows as a lack of confirms.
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

pub(crate) async fn run(
    settings: Arc<Settings>,
    producer: Producer,
    report_ahead: oneshot::Sender<StreamAhead>,
    mut mailbox: Mailbox,
) {
    // Later sessions find the ids that the first one has published.
    let mut report_ahead = Some(report_ahead);
    let mut unconfirmed = Vec::new();
    for first_node in 0.. {
        let session = async {
            let layout = Layout::discover(&settings, &producer.name, first_node).await?;
            let ahead = match layout.highest_id {
                Some(id) => (id > producer.known_until).then_some(StreamAhead::At(id)),
                None => producer.may_be_restored.then_some(StreamAhead::Unknown),
            };
            if let Some((report, ahead)) = report_ahead.take().zip(ahead) {
                let _ = report.send(ahead);
                return Ok(());
            }
            let mut session = Session { layout, sent: 0 };
            let ended = session
                .publish(&mut mailbox, std::mem::take(&mut unconfirmed))
                .await;
            unconfirmed = session.take_back();
            ended
        };
        match session.await {
            Ok(()) => return,
            Err(fault) => mailbox.back_off(fault).await,
        }
        if mailbox.inbox.is_closed() {
            return;
        }
    }
}

struct Session {
    layout: Layout,
    /// Numbers the messages in the order given.
    sent: u64,
}

impl Session {
    /// Publishes until the relay lets go, or the session must be replaced.
    async fn publish(&mut self, mailbox: &mut Mailbox, unconfirmed: Vec<Publish>) -> Result<()> {
        if unconfirmed.is_empty() {
            mailbox.report_state(SinkState::Up);
        }
        self.send(unconfirmed);
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                biased;
                Some((connection, response)) = self.layout.responses.recv() => match response? {
                    ResponseKind::PublishConfirm(confirm) => {
                        let publisher = self.layout.publisher(connection, confirm.publisher_id)?;
                        mailbox.report_outcomes(publisher.confirm(&confirm.publishing_ids).map(|ticket| (ticket, Outcome::Confirmed)).collect());
                        mailbox.report_state(self.trouble()?.map_or(SinkState::Up, SinkState::Blocked));
                    }
                    ResponseKind::PublishError(_) | ResponseKind::MetadataUpdate(_) => {
                        return Err(Fault::transient("a stream was deleted, or its leader has moved"));
                    }
                    _ => {}
                },
                batch = mailbox.inbox.recv() => match batch {
                    Some(batch) => self.send(batch),
                    None => return Ok(()),
                },
                _ = ticks.tick() => self.trouble()?.into_iter().for_each(|fault| mailbox.report_state(SinkState::Blocked(fault))),
            }
        }
    }

    /// Confirms from other streams must not hide one that never confirms. Fails past the deadline.
    fn trouble(&mut self) -> Result<Option<Fault>> {
        let since = self
            .layout
            .publishers()
            .filter_map(|publisher| publisher.waiting_since())
            .min();
        let fault = || {
            Fault::transient("RabbitMQ is not confirming stream messages").with_fix(
                "Check the broker's alarms, and that each stream has a majority of its members up.",
            )
        };
        match since.map(|since| since.elapsed()).unwrap_or_default() {
            waited if waited > CONFIRM_TIMEOUT => Err(fault()),
            waited => Ok((waited > SLOW_CONFIRM).then(fault)),
        }
    }

    fn send(&mut self, batch: Vec<Publish>) {
        let (layout, numbers) = (&mut self.layout, self.sent..);
        self.sent += batch.len() as u64;
        let addressed = batch.into_iter().zip(numbers).map(|(publish, number)| {
            let Destination::Stream(route) = publish.message.destination else {
                unreachable!("exchanges have their own sink")
            };
            (
                layout.choose(route, &publish.message),
                route,
                publish,
                number,
            )
        });
        let mut batch: Vec<_> = addressed.collect();
        // Each partition's messages go together, in their order, so that frames are few and full.
        batch.sort_by_key(|(stream, ..)| *stream);
        let mut frames: Vec<Frames> = layout
            .connections
            .iter()
            .map(|connection| Frames::new(connection.dialect, layout.frame_max))
            .collect();
        for (stream, route, publish, number) in batch {
            let (connection, publisher) =
                layout.publisher_for(stream, route, publish.sequence.is_some());
            // A publisher without a name is not deduplicated, and its ids only match confirms.
            let id = publish.sequence.unwrap_or(number);
            frames[connection].add(publisher.id, id, &publish.message);
            publisher.expect(id, number, publish);
        }
        layout
            .connections
            .iter()
            .zip(frames)
            .for_each(|(connection, frames)| connection.write(frames.finish()));
    }

    /// The messages without a confirm, in the order given.
    fn take_back(mut self) -> Vec<Publish> {
        let mut numbered: Vec<_> = self
            .layout
            .publishers()
            .flat_map(|publisher| publisher.take_back())
            .collect();
        numbered.sort_by_key(|(number, _)| *number);
        numbered.into_iter().map(|(_, publish)| publish).collect()
    }
}
