//! What the driver needs of a source of events.

use postrider_engine::Engine;
use postrider_event::{Lsn, Position};

use crate::{
    dispatcher::Dispatcher,
    questions::{Answer, Question},
    status::Drain,
};

/// Reads a source, and hands its events to the engine in commit order.
pub(crate) trait Feed {
    /// Hands the engine all that it wants of what has arrived.
    fn hand_over(&mut self, engine: &mut Engine, dispatcher: &mut Dispatcher<'_>);

    /// Whether all that has arrived is handed over, and [`Self::receive`] may bring more.
    fn is_empty(&self) -> bool;

    /// Waits until more has arrived. It is safe to cancel.
    async fn receive(&mut self);

    /// How much of a source with a known end has been read.
    fn drain(&self, frontier: Position) -> Option<Drain>;

    /// When the next event that waits here committed.
    fn next_committed_at(&self) -> Option<i64> {
        None
    }

    /// What Postgres must be asked before more can be handed over.
    fn question(&self, _frontier: Position) -> Option<Question> {
        None
    }

    /// Takes the answer to [`Self::question`].
    fn take_answer(&mut self, _answer: Answer, _engine: &mut Engine) {}

    /// Lets the source forget every transaction that commits before this.
    fn acknowledge(&self, _lsn: Lsn) {}
}
