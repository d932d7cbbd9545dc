//! Keeps the relay's state in the database, for `status` and `check`.
//!
//! It has a session of its own, so it still speaks while a save fails or hangs. Nothing waits for it.

use std::time::Duration;

use postrider_admin::{Answer, AnswerSession};
use postrider_engine::Mode;
use postrider_event::{FaultKind, Result, Retry};
use postrider_postgres::{Target, within};
use tokio::task::JoinHandle;

use crate::{
    config::RelayConfig,
    session::ANSWER_DEADLINE,
    status::{State, StatusBoard},
};

/// Well within [`AnswerSession::SILENCE_LIMIT`].
const INTERVAL: Duration = Duration::from_secs(2);
/// A state that flaps is written no more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

/// Records until it is dropped.
pub(crate) struct Recorder(JoinHandle<()>);

impl Recorder {
    /// None for `--once`, since any commit after its last one would make `pg_upgrade` refuse the slot.
    pub(crate) fn start(config: &RelayConfig, mode: Mode, board: &StatusBoard) -> Option<Self> {
        let task = Task {
            postgres: config.source.postgres.clone(),
            slot: config.source.slot.clone(),
            board: board.clone(),
        };
        (mode == Mode::Forever).then(|| Self(tokio::task::spawn_local(task.run())))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Task {
    postgres: Target,
    slot: String,
    board: StatusBoard,
}

impl Task {
    async fn run(self) {
        let mut logged = None;
        loop {
            // The relay itself reports a server that it can't reach.
            if self.answer().is_some()
                && let Err(fault) = self.record().await
                && fault.retry() != Retry::Soon
                && logged.replace(fault.kind) != Some(fault.kind)
            {
                tracing::warn!("`postrider status` can't be told this relay's state: {fault}");
            }
            self.pause().await;
        }
    }

    /// Goes on for as long as the relay has an answer. Any failure ends the session, so that an answer
    /// that could not be replaced is seen to be stale.
    async fn record(&self) -> Result<()> {
        let open = async { AnswerSession::open(self.postgres.connect().await?).await };
        let Some(session) = step(open).await? else {
            return Ok(());
        };
        let mut recorded = None;
        while let Some(answer) = self.answer() {
            if recorded.as_ref() == Some(&answer) {
                step(session.confirm()).await?;
            } else {
                step(session.record(&self.slot, &answer)).await?;
                recorded = Some(answer);
            }
            self.pause().await;
        }
        step(session.withdraw()).await
    }

    /// None while the relay has nothing to say, or needs the connection for itself.
    fn answer(&self) -> Option<Answer> {
        let status = self.board.read();
        let has_begun =
            status.since.is_some() || status.reason.is_some() || status.reader_pid.is_some();
        let fault_kind = status.reason.as_ref().map(|fault| fault.kind);
        let lacks_connection = fault_kind == Some(FaultKind::TooManyConnections);
        let may_speak = has_begun && status.state != State::Standby && !lacks_connection;
        may_speak.then_some(Answer {
            state: status.state,
            reason: status.reason,
            reader_pid: status.reader_pid,
        })
    }

    async fn pause(&self) {
        tokio::time::sleep(SHORTEST_PAUSE).await;
        let _ = tokio::time::timeout(INTERVAL, self.board.changed()).await;
    }
}

fn step<T>(work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
    within(ANSWER_DEADLINE, "recording the relay's state", work)
}
