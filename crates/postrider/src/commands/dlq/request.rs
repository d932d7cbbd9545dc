//! `replay` and `discard`: records the request, and watches the leader carry it out.

use std::{
    collections::BTreeMap,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use postrider_admin::operator::{self, Action, Filter, Outcome, Requested};
use postrider_event::{LetterId, Result};
use postrider_replication::slot::Slot;
use serde_json::json;

use super::{Session, WHILE_BEING_SENT};
use crate::output;

/// With no progress for this long, beyond what `--rate` explains, the request is left queued.
const PATIENCE: Duration = Duration::from_secs(15);
const REHEARSAL_PAGE: u64 = 500;

pub(super) async fn request(
    session: &Session,
    filter: &Filter,
    action: Action,
    wait: bool,
) -> Result<ExitCode> {
    let letters = operator::request(&session.connection, filter, action).await?;
    let requested = letters.count;
    let (outcome, why_queued) = match wait {
        true => watch(session, &letters).await?,
        false => (
            Outcome {
                pending: requested,
                ..Outcome::default()
            },
            "the relay carries it out in the background",
        ),
    };
    let Outcome {
        pending,
        failed,
        held,
        discarded,
    } = outcome;
    let done = requested - pending - failed - held - discarded;
    let refused = letters.refused + discarded;
    let why_refused = match action {
        Action::Discard => {
            format!(
                "{refused} were not discarded, because the relay is sending them. {WHILE_BEING_SENT}"
            )
        }
        Action::Replay(_) => format!("{refused} were not replayed, because they are discarded."),
    };
    let (verb, name) = if action == Action::Discard {
        ("Discarded", "discarded")
    } else {
        ("Delivered", "delivered")
    };
    if session.json {
        output::json(
            &json!({ "requested": requested, name: done, "failed": failed, "held": held, "queued": pending, "refused": refused }),
        );
    } else if requested + refused == 0 {
        output::line("No dead letters match.");
    } else {
        let lines = [
            (done, format!("{verb} {done} of {requested}.")),
            (
                failed,
                format!("{failed} failed again: see `postrider dlq summary`."),
            ),
            (
                held,
                format!("{held} are still held behind an earlier dead letter of their key."),
            ),
            (refused, why_refused),
            (
                pending,
                format!("The request for {pending} is queued: {why_queued}."),
            ),
        ];
        lines
            .iter()
            .filter(|(count, _)| *count > 0)
            .for_each(|(_, line)| output::line(line));
    }
    Ok(if failed + held + refused > 0 {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

async fn watch(session: &Session, letters: &Requested) -> Result<(Outcome, &'static str)> {
    let Session {
        connection, relay, ..
    } = session;
    let bar = output::progress_bar(letters.count);
    let mut last_progress = Instant::now();
    loop {
        let asked = Instant::now();
        let outcome = operator::outcome(connection, &relay.source.slot, letters).await?;
        let finished = letters.count - outcome.pending;
        if finished != bar.position() {
            last_progress = asked;
        }
        bar.set_position(finished);
        bar.set_message(format!("{finished} of {}", letters.count));
        if outcome.pending == 0 {
            return Ok((outcome, ""));
        } else if Slot::find(connection, &relay.source.slot)
            .await?
            .is_none_or(|slot| slot.active_pid.is_none())
        {
            return Ok((
                outcome,
                "no relay is running, and the next one to start carries it out",
            ));
        } else if asked - last_progress > PATIENCE {
            return Ok((
                outcome,
                "the relay is not getting on with it now, and its status page says why",
            ));
        }
        // Counting a great many letters takes long, and should not slow the relay down.
        tokio::time::sleep(
            (asked.elapsed() * 10).clamp(Duration::from_millis(100), Duration::from_secs(5)),
        )
        .await;
    }
}

/// Routes the letters as a replay would, and counts what would come of them.
pub(super) async fn rehearse_replay(session: &Session, filter: &Filter) -> Result<()> {
    let (mut dispatcher, mut after, mut letters) = (session.dispatcher(), 0, 0_u64);
    let mut outcomes = BTreeMap::<(String, &str), (u64, LetterId)>::new();
    loop {
        let page = operator::records(&session.connection, filter, after, REHEARSAL_PAGE).await?;
        let Some(last) = page.last() else { break };
        (after, letters) = (last.id, letters + page.len() as u64);
        for stored in page {
            for dispatch in dispatcher.replay(
                &Arc::new(stored.record),
                &stored.route,
                &stored.other_routes,
            ) {
                let outcome = dispatch
                    .message
                    .as_ref()
                    .map_or_else(|failure| failure.reason.name(), |_| "would be published");
                outcomes
                    .entry((dispatch.route.name.clone(), outcome))
                    .or_insert((0, stored.id))
                    .0 += 1;
            }
        }
    }
    if session.json {
        let shown = outcomes.iter().map(|((route, outcome), (count, first))| json!({ "route": route, "outcome": outcome, "count": count, "first_id": first }));
        output::json(
            &json!({ "dry_run": true, "matched": letters, "outcomes": shown.collect::<Vec<_>>() }),
        );
        return Ok(());
    }
    output::line(format!(
        "Would replay {letters} dead letters. Nothing was changed."
    ));
    if letters > 0 {
        let rows = outcomes
            .into_iter()
            .map(|((route, outcome), (count, first))| {
                [count.to_string(), route, outcome.into(), first.to_string()]
            });
        output::table(
            [["COUNT", "ROUTE", "OUTCOME", "FIRST ID"].map(String::from)]
                .into_iter()
                .chain(rows),
        );
    }
    Ok(())
}
