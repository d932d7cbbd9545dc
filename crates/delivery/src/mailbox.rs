//! How a sink's task gets messages and sends reports.

use postrider_event::{Fault, Outcome, Publish, Sink, SinkState, Ticket};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::pauses::Pauses;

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
    pub inbox: UnboundedReceiver<Vec<Publish>>,
    reports: UnboundedSender<Report>,
    reported_state: Option<SinkState>,
    pauses: Pauses,
}

impl Mailbox {
    pub(crate) fn new(
        sink: Sink,
        inbox: UnboundedReceiver<Vec<Publish>>,
        reports: UnboundedSender<Report>,
    ) -> Self {
        Self {
            sink,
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
            let _ = self.reports.send(Report::State(self.sink, state));
        }
    }

    /// Reports a lost or refused connection, and waits before the next try.
    pub(crate) async fn back_off(&mut self, fault: Fault) {
        if let Some(SinkState::Up | SinkState::Blocked(_)) = self.reported_state {
            self.pauses = Pauses::default();
            let server = match self.sink {
                Sink::Amqp => "rabbitmq",
                Sink::Stream => "rabbitmq_stream",
            };
            metrics::counter!("postrider_reconnects_total", "server" => server).increment(1);
        }
        self.report_state(SinkState::Down(fault));
        self.pauses.wait().await;
    }
}
