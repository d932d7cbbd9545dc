//! Finds the message that ends the consumer's process, before the broker blames all that came with it.
//!
//! A quorum queue counts a lost connection against every unacknowledged message, and dead-letters each
//! one at its delivery limit. So a message that has come back twice is a *suspect*. Suspects run alone,
//! and each such run is noted in the inbox first. A message that comes back from two runs of its own is
//! to blame.
//!
//! A smaller prefetch would also spare the others. But the broker puts a returned message behind those
//! that were returned earlier, so the next crash would reorder a key.

use std::sync::{Mutex, PoisonError};

use tokio_postgres::{Client, Error};

use super::incoming::Incoming;

/// One return is what any restart causes, and must not slow the consumer down.
const RETURNS_OF_A_SUSPECT: i64 = 2;

pub(super) fn is_suspect(message: &Incoming) -> bool {
    message.times_returned() >= RETURNS_OF_A_SUSPECT
}

/// What a suspect's earlier runs say about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    MayRun,
    EndsTheProcess,
}

/// The notes on suspects' runs.
#[derive(Default)]
pub(super) struct CrashNotes {
    /// The last suspect that this process ran. The process is still here, so that run did not end it.
    last_run: Mutex<Option<Identity>>,
}

#[derive(PartialEq, Eq)]
struct Identity {
    source: String,
    id: String,
}

impl CrashNotes {
    /// Judges a suspect. If it may run, that run is noted durably.
    pub(super) async fn judge(
        &self,
        client: &mut Client,
        consumer: &str,
        suspect: &Incoming,
    ) -> Result<Verdict, Error> {
        // A note is a claim under another consumer's name, so it needs no further table or grant.
        let notes_name = format!("{consumer} (alone)");
        let note = |returns: i64| format!("{returns}:{}", suspect.id());
        let returns = suspect.times_returned();

        // Claiming is the only way to read the inbox, so these claims are rolled back.
        let transaction = client.transaction().await?;
        let sql = "SELECT postrider.inbox_claim($1, $3, $4) AS is_unfinished,
            NOT postrider.inbox_claim($2, $3, $5)
                AND NOT postrider.inbox_claim($2, $3, $6) AS ran_twice";
        let row = transaction
            .query_one(
                sql,
                &[
                    &consumer,
                    &notes_name,
                    &suspect.source(),
                    &suspect.id(),
                    &note(returns - 1),
                    &note(returns - 2),
                ],
            )
            .await?;
        transaction.rollback().await?;
        if row.get("is_unfinished") && row.get("ran_twice") && !self.has_survived(suspect) {
            return Ok(Verdict::EndsTheProcess);
        }

        *self.last_run.lock().unwrap_or_else(PoisonError::into_inner) = Some(identity(suspect));
        let sql = "SELECT postrider.inbox_claim($1, $2, $3, keep => '1 day')";
        client
            .execute(sql, &[&notes_name, &suspect.source(), &note(returns)])
            .await?;
        Ok(Verdict::MayRun)
    }

    fn has_survived(&self, suspect: &Incoming) -> bool {
        *self.last_run.lock().unwrap_or_else(PoisonError::into_inner) == Some(identity(suspect))
    }
}

fn identity(message: &Incoming) -> Identity {
    Identity {
        source: message.source().to_owned(),
        id: message.id().to_owned(),
    }
}
