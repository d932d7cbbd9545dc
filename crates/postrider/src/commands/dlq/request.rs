//! `replay` and `discard`: records the request, and watches the leader carry it out.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use postrider_admin::operator::{self, Action, Outcome, Requested};
use postrider_event::Result;
use postrider_replication::slot::Slot;
use serde_json::json;

use super::session::Session;
use crate::{cli::Selection, output, progress};

/// With no progress for this long, the request is left queued.
const PATIENCE: Duration = Duration::from_secs(15);
const SHORTEST_POLL: Duration = Duration::from_millis(100);
const LONGEST_POLL: Duration = Duration::from_secs(5);

/// Whether to wait for the leader to carry a request out.
#[derive(Clone, Copy)]
pub(super) enum Waiting {
    Yes,
    No,
}

/// Where a request stood when the command stopped watching.
struct Watched {
    outcome: Outcome,
    /// Why any letters are still pending.
    why_queued: &'static str,
}

pub(super) async fn request(
    session: &Session,
    selection: &Selection,
    action: Action,
    waiting: Waiting,
) -> Result<ExitCode> {
    let filter = session.filter(selection).await?;
    let letters = operator::request(&session.connection, &filter, action).await?;
    follow(session, &letters, waiting, &LeftOut::default()).await
}

/// Selected letters that a request was not made for.
#[derive(Default)]
pub(super) struct LeftOut {
    pub count: u64,
    /// A sentence for each cause.
    pub explanations: Vec<String>,
}

/// Reports what comes of a request that has been recorded.
pub(super) async fn follow(
    session: &Session,
    letters: &Requested,
    waiting: Waiting,
    left_out: &LeftOut,
) -> Result<ExitCode> {
    let action = letters.action;
    let requested = letters.count;
    let Watched {
        outcome,
        why_queued,
    } = match waiting {
        Waiting::Yes => watch(session, letters).await?,
        Waiting::No => Watched {
            outcome: Outcome {
                pending: requested,
                ..Outcome::default()
            },
            why_queued: "the relay carries it out in the background",
        },
    };
    let Outcome {
        pending,
        failed,
        held,
        discarded,
    } = outcome;
    let done = requested - pending - failed - held - discarded;
    let refused = letters.refused + discarded;
    let verb = match action {
        Action::Discard => "Discarded",
        Action::Replay(_) => "Delivered",
    };
    if session.wants_json() {
        output::json(&json!({
            "requested": requested,
            verb.to_lowercase(): done,
            "failed": failed,
            "held": held,
            "queued": pending,
            "refused": refused + left_out.count,
        }));
    } else if requested + refused + left_out.count == 0 {
        output::line("No dead letters match.");
    } else {
        if done > 0 {
            output::line(format!("{verb} {done} of {requested}."));
        }
        if failed > 0 {
            output::line(format!(
                "{failed} failed again: see `postrider dlq summary`."
            ));
        }
        if held > 0 {
            output::line(format!(
                "{held} are still held behind an earlier dead letter of their key."
            ));
        }
        if refused > 0 {
            output::line(why_refused(action, refused));
        }
        for explanation in &left_out.explanations {
            output::line(explanation);
        }
        if pending > 0 {
            output::line(format!(
                "The request for {pending} is queued: {why_queued}."
            ));
        }
    }
    if failed + held + refused + left_out.count > 0 {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn why_refused(action: Action, count: u64) -> String {
    match action {
        Action::Discard => format!(
            "{count} were not discarded, because the relay is sending them. \
             Try again once the broker has answered, or stop the relay first."
        ),
        Action::Replay(_) => format!("{count} were not replayed, because they are discarded."),
    }
}

async fn watch(session: &Session, letters: &Requested) -> Result<Watched> {
    let connection = &session.connection;
    let bar = progress::bar(letters.count);
    let mut last_progress = Instant::now();
    loop {
        let asked = Instant::now();
        let outcome = operator::outcome(connection, session.slot(), letters).await?;
        let stop = |why_queued| {
            Ok(Watched {
                outcome,
                why_queued,
            })
        };
        let finished = letters.count - outcome.pending;
        if finished != bar.position() {
            last_progress = asked;
        }
        bar.set_position(finished);
        bar.set_message(format!("{finished} of {}", letters.count));
        if outcome.pending == 0 {
            return stop("");
        }
        let slot = Slot::find(connection, session.slot()).await?;
        if slot.is_none_or(|slot| slot.active_pid.is_none()) {
            return stop("no relay is running, and the next one to start carries it out");
        }
        if asked - last_progress > PATIENCE {
            return stop("the relay is not getting on with it now, and its status page says why");
        }
        // Counting a great many letters takes long, and should not slow the relay down.
        let pause = (asked.elapsed() * 10).clamp(SHORTEST_POLL, LONGEST_POLL);
        tokio::time::sleep(pause).await;
    }
}
