//! How a sink's task gets messages and sends reports.

use std::sync::Arc;

use postrider_event::{Fault, Outcome, Protocol, Publish, Sink, SinkState, Ticket};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::{pauses::Pauses, settings::Settings};

/// News from a sink.
#[derive(Debug)]
pub enum Report {
    /// Outcomes of messages.
    Outcomes(Vec<(Ticket, Outcome)>),
    /// A change of its connection's state.
    State(Sink, SinkState),
}

/// One sink's ends of the channels to the relay. The relay's window bounds what is in them.
pub(crate) struct Mailbox {
    sink: Sink,
    settings: Arc<Settings>,
    pub inbox: UnboundedReceiver<Vec<Publish>>,
    reports: UnboundedSender<Report>,
    reported_state: Option<SinkState>,
    pauses: Pauses,
}

fn reconnects(sink: Sink, settings: &Settings) -> metrics::Counter {
    let server = match sink.protocol {
        Protocol::Amqp => "rabbitmq",
        Protocol::Stream => "rabbitmq_stream",
    };
    let mut labels = vec![("server", server.to_owned())];
    labels.extend(settings.label().map(|name| ("broker", name.to_owned())));
    metrics::counter!("postrider_reconnects_total", &labels)
}

impl Mailbox {
    pub(crate) fn new(
        sink: Sink,
        settings: Arc<Settings>,
        inbox: UnboundedReceiver<Vec<Publish>>,
        reports: UnboundedSender<Report>,
    ) -> Self {
        reconnects(sink, &settings).increment(0);
        Self {
            sink,
            settings,
            inbox,
            reports,
            reported_state: None,
            pauses: Pauses::default(),
        }
    }

    pub(crate) fn report_outcomes(&self, outcomes: Vec<(Ticket, Outcome)>) {
        if !outcomes.is_empty() {
            let _ = self.reports.send(Report::Outcomes(outcomes));
        }
    }

    /// Reports the state if it has changed.
    pub(crate) fn report_state(&mut self, state: SinkState) {
        if self.reported_state.as_ref() != Some(&state) {
            self.reported_state = Some(state.clone());
            let state = match state {
                SinkState::Up => SinkState::Up,
                SinkState::Blocked(fault) => SinkState::Blocked(self.settings.blame(fault)),
                SinkState::Down(fault) => SinkState::Down(self.settings.blame(fault)),
            };
            let _ = self.reports.send(Report::State(self.sink, state));
        }
    }

    /// Reports a lost or refused connection, and waits before the next try.
    pub(crate) async fn back_off(&mut self, fault: Fault) {
        if let Some(SinkState::Up | SinkState::Blocked(_)) = self.reported_state {
            self.pauses = Pauses::default();
            reconnects(self.sink, &self.settings).increment(1);
        }
        self.report_state(SinkState::Down(fault));
        self.pauses.wait().await;
    }
}
