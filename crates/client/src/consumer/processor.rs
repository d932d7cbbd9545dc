//! Settles one message: claims it in the inbox, runs the handler, retries, and acknowledges it.

use std::{
    panic::AssertUnwindSafe,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures_util::FutureExt;
use postrider_delivery::Pauses;
use postrider_event::Fault;
use tokio::sync::Semaphore;
use tokio_postgres::{Client, Statement, Transaction};

use super::{
    crashes::{CrashNotes, Verdict},
    errors::{HandlerError, connection_lost, describe, describe_panic, ensure_database_is_set_up},
    incoming::Incoming,
    rejection::reject,
    settings::Settings,
};

const CLAIM: &str = "SELECT postrider.inbox_claim($1, $2, $3) AS is_new";
const TRIAL_CLAIM: &str =
    "BEGIN; SELECT postrider.inbox_claim('', '', gen_random_uuid()::text); ROLLBACK";

/// The handler and the database sessions, which all messages share.
pub(super) struct Processor<'a, C, H> {
    settings: &'a Settings,
    crash_notes: &'a CrashNotes,
    connect: C,
    handler: H,
    handler_permits: Semaphore,
    /// Messages are rejected one at a time, because each rejection opens a broker connection.
    rejection_permit: Semaphore,
    idle_sessions: Mutex<Vec<Session>>,
}

/// A database connection on which [`CLAIM`] is prepared.
struct Session {
    client: Client,
    claim: Statement,
}

enum Attempt {
    Done,
    Failed(String),
    /// The database is to blame, so this does not count as an attempt.
    Interrupted(tokio_postgres::Error),
}

impl<'a, C, H> Processor<'a, C, H>
where
    C: AsyncFn() -> Result<Client, tokio_postgres::Error>,
    H: AsyncFn(&Transaction<'_>, &Incoming) -> Result<(), HandlerError>,
{
    pub(super) fn new(
        settings: &'a Settings,
        crash_notes: &'a CrashNotes,
        connect: C,
        handler: H,
    ) -> Self {
        Self {
            settings,
            crash_notes,
            connect,
            handler,
            handler_permits: Semaphore::new(settings.concurrency.into()),
            rejection_permit: Semaphore::new(1),
            idle_sessions: Mutex::default(),
        }
    }

    /// Fails if the login is refused or the inbox is unusable, but not if the database is down.
    pub(super) async fn check_inbox(&self) -> Result<(), Fault> {
        match self.take_session().await {
            Ok(session) => self.idle_sessions().push(session),
            Err(error) => ensure_database_is_set_up(&error)?,
        }
        Ok(())
    }

    /// Returns the message once it has taken effect or has been rejected, and is acknowledged.
    pub(super) async fn process(&self, message: Incoming) -> Result<Incoming, Fault> {
        let mut failures = 0;
        let mut pauses = Pauses::default();
        loop {
            match self.attempt(&message).await {
                Attempt::Done => break,
                Attempt::Interrupted(error) => {
                    ensure_database_is_set_up(&error)?;
                    tracing::warn!(
                        event_id = message.id(),
                        correlation_id = message.correlation_id(),
                        "can't use the database: {error}"
                    );
                    pauses.wait().await;
                }
                Attempt::Failed(error) => {
                    failures += 1;
                    if failures >= self.settings.max_attempts {
                        let _permit = self.rejection_permit.acquire().await;
                        reject(self.settings, &message, &error).await;
                        break;
                    }
                    tokio::time::sleep(self.settings.delay_after(failures)).await;
                }
            }
        }
        acknowledge(&message).await?;
        Ok(message)
    }

    /// Settles a message that may have ended the process before. No other message may run meanwhile.
    pub(super) async fn process_suspect(&self, suspect: Incoming) -> Result<(), Fault> {
        // If it can't be judged, it runs. An outage or a bad id is then handled as for any message.
        match self.judge(&suspect).await.unwrap_or(Verdict::MayRun) {
            Verdict::MayRun => {
                self.process(suspect).await?;
            }
            Verdict::EndsTheProcess => {
                let error =
                    "the consumer's process ended twice while it handled this message alone";
                reject(self.settings, &suspect, error).await;
                acknowledge(&suspect).await?;
            }
        }
        Ok(())
    }

    async fn judge(&self, suspect: &Incoming) -> Result<Verdict, tokio_postgres::Error> {
        let mut session = self.take_session().await?;
        let verdict = self
            .crash_notes
            .judge(&mut session.client, &self.settings.name, suspect)
            .await?;
        self.idle_sessions().push(session);
        Ok(verdict)
    }

    async fn attempt(&self, message: &Incoming) -> Attempt {
        let _permit = self.handler_permits.acquire().await;
        let mut session = match self.take_session().await {
            Ok(session) => session,
            Err(error) => return Attempt::Interrupted(error),
        };
        let attempt = match self.claim_and_handle(&mut session, message).await {
            Ok(()) => Attempt::Done,
            // If a claim still works, the database is well, and so the handler is to blame.
            Err(failure) => match session.client.batch_execute(TRIAL_CLAIM).await {
                Ok(()) => Attempt::Failed(describe(&*failure)),
                Err(error) => return Attempt::Interrupted(error),
            },
        };
        self.idle_sessions().push(session);
        attempt
    }

    async fn claim_and_handle(
        &self,
        session: &mut Session,
        message: &Incoming,
    ) -> Result<(), HandlerError> {
        let transaction = session.client.transaction().await?;
        let claim = transaction
            .query_one(
                &session.claim,
                &[&self.settings.name, &message.source(), &message.id()],
            )
            .await?;
        if claim.get("is_new") {
            let handling = AssertUnwindSafe(async { (self.handler)(&transaction, message).await });
            match handling.catch_unwind().await {
                Ok(outcome) => outcome?,
                Err(panic) => return Err(describe_panic(&*panic)),
            }
            // If the handler ignored an SQL error, COMMIT would roll back silently. This fails instead.
            transaction.batch_execute("SELECT").await?;
        }
        transaction.commit().await?;
        Ok(())
    }

    async fn take_session(&self) -> Result<Session, tokio_postgres::Error> {
        if let Some(session) = self.idle_sessions().pop() {
            return Ok(session);
        }
        let client = (self.connect)().await?;
        client.batch_execute(TRIAL_CLAIM).await?;
        let claim = client.prepare(CLAIM).await?;
        Ok(Session { client, claim })
    }

    fn idle_sessions(&self) -> MutexGuard<'_, Vec<Session>> {
        self.idle_sessions
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

async fn acknowledge(message: &Incoming) -> Result<(), Fault> {
    message
        .0
        .ack(Default::default())
        .await
        .map_err(connection_lost)?;
    Ok(())
}
