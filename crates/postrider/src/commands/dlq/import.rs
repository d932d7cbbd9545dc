//! `import`: from a broker's dead-letter queue into the table.

use std::sync::Arc;

use postrider_delivery::{Broker, Rejected, Settings};
use postrider_event::{
    Failure, Fault, FaultKind, LetterState, NewLetter, Position, Reason, Record, Result, Verdict,
};
use postrider_routing::imported::{self, IMPORTED};
use postrider_store::leader;

use super::session::Session;
use crate::{output, progress};

pub(super) async fn import(session: &Session, settings: &Settings, queue: &str) -> Result<()> {
    let Session {
        relay, connection, ..
    } = session;
    let blame = |fault| settings.blame(fault);
    let broker = Broker::connect(&settings.nodes).await.map_err(blame)?;
    let mut messages = broker.rejected_messages(queue).await.map_err(blame)?;
    let route = relay.source.router.imported(settings.name.id());
    let bar = progress::bar(messages.left().into());
    let text_relation = imported::relation(true);
    let binary_relation = imported::relation(false);
    let mut dispatcher = session.dispatcher();
    let mut position = Position::before(connection.end_of_wal().await?);
    let committed_at = std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as i64;
    while let batch @ [_, ..] = &messages.next_batch().await?[..] {
        let mut letters = Vec::new();
        for Rejected {
            queue: origin,
            error,
            message,
        } in batch
        {
            let origin = origin.as_deref().ok_or_else(|| {
                let what = format!(
                    "after {} imports, {queue:?} has a message \
                    that does not say which queue rejected it",
                    bar.position()
                );
                Fault::new(FaultKind::Refused, what).with_fix(
                    "It is still there. Name a dead-letter queue, not the queue that consumers read.",
                )
            })?;
            let (tuple, is_text) = imported::tuple(&settings.name, origin, message);
            let relation = if is_text {
                &text_relation
            } else {
                &binary_relation
            };
            let failure = Failure::new(
                Reason::Rejected,
                settings.labelled(&format!("queue {origin:?} gave up on it: {error}")),
            );
            letters.push(NewLetter {
                is_for_one_route: true,
                record: Arc::new(Record {
                    relation: Arc::clone(relation),
                    position,
                    committed_at,
                    xid: None,
                    tuple,
                }),
                route: route.id.clone(),
                other_routes: Vec::new(),
                verdict: Verdict {
                    state: LetterState::Dead,
                    failure,
                    attempts: 1,
                    retry_in: None,
                    holds: None,
                },
            });
            position = position.next();
        }
        // In this order, a crash can store a message twice but can't lose it.
        let labels = dispatcher.labels(&letters);
        connection
            .atomically(leader::insert(
                connection,
                &relay.source.slot,
                &letters,
                &labels,
            ))
            .await?;
        messages.settle().await?;
        bar.inc(letters.len() as u64);
    }
    messages.close().await?;
    broker.close().await;
    if session.wants_json() {
        output::json(&serde_json::json!({ "imported": bar.position() }));
    } else {
        output::line(format!(
            "Imported {}. Next: postrider dlq list --route {IMPORTED}",
            bar.position()
        ));
    }
    Ok(())
}
