//! Feeds the engine from a scan of a table.

use std::sync::Arc;

use futures_util::{FutureExt, Stream, StreamExt};
use postrider_engine::Engine;
use postrider_event::{Position, Record, Relation, Result, Tuple};
use postrider_routing::Binding;

use crate::{dispatcher::Dispatcher, feed::Feed, status::Drain};

pub(crate) struct ScanFeed<S> {
    pub rows: S,
    /// What `rows` gave last, until it is handed over. The inner None is its end.
    pub received: Option<Option<Result<Tuple>>>,
    pub total: u64,
    pub relation: Arc<Relation>,
    pub binding: Arc<Binding>,
    /// Stands for the time of each row's commit, in microseconds since 1970.
    pub read_at: i64,
}

impl<S: Stream<Item = Result<Tuple>> + Unpin> Feed for ScanFeed<S> {
    fn hand_over(&mut self, engine: &mut Engine, dispatcher: &mut Dispatcher<'_>) {
        let mut dispatches = Vec::new();
        while engine.wants_events() {
            let at_hand = self.received.take();
            match at_hand.or_else(|| self.rows.next().now_or_never()) {
                None => break,
                Some(None) => engine.handle_end_of_source(),
                Some(Some(Err(fault))) => engine.handle_read_failure(fault.into()),
                Some(Some(Ok(tuple))) => {
                    let record = Arc::new(Record {
                        relation: self.relation.clone(),
                        position: engine.frontier(),
                        committed_at: self.read_at,
                        xid: None,
                        tuple,
                    });
                    dispatcher.dispatch(&self.binding, &record, &mut dispatches);
                    engine.handle_event(&record, &mut dispatches);
                }
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.received.is_none()
    }

    async fn receive(&mut self) {
        self.received = Some(self.rows.next().await);
    }

    fn drain(&self, frontier: Position) -> Option<Drain> {
        Some(Drain {
            done: frontier.ordinal,
            total: self.total,
        })
    }
}
