//! The check of what a running relay says of itself.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::Connection;

use super::findings::Findings;
use crate::status::{Answer, Presence, State, presence::silence};

const CHECK: &str = "relay";
const POLL: Duration = Duration::from_millis(200);
/// A halted relay looks once a second whether a person has acted.
const POLLS_FOR_A_FIX: u32 = 10;

/// A role that may not look gets a warning.
pub(super) async fn check(connection: &Connection, slot: &str, findings: &mut Findings) {
    match settled_presence(connection, slot, findings).await {
        Ok(Presence::Answering(recorded)) => judge(recorded.answer, findings),
        Ok(Presence::Silent { reader_pid, .. }) => findings.warn_of(CHECK, silence(reader_pid)),
        Ok(Presence::Absent { .. }) => findings.ok(CHECK, "none is running"),
        Err(fault) => findings.warn_of(CHECK, fault.context("can't read its state")),
    }
}

/// If nothing else is wrong, the cause may just have been removed, so the relay gets time to notice.
async fn settled_presence(
    connection: &Connection,
    slot: &str,
    findings: &Findings,
) -> Result<Presence> {
    let polls = if findings.has_error() {
        0
    } else {
        POLLS_FOR_A_FIX
    };
    for _ in 0..polls {
        match Presence::find(connection, slot).await? {
            Presence::Answering(recorded) if recorded.answer.reason.is_some() => {
                tokio::time::sleep(POLL).await;
            }
            presence => return Ok(presence),
        }
    }
    Presence::find(connection, slot).await
}

fn judge(answer: Answer, findings: &mut Findings) {
    let state = format!("it is {}", answer.state.name());
    let Some(fault) = answer.reason else {
        return findings.ok(CHECK, state);
    };
    let kind = match answer.state {
        State::Halted => FaultKind::Setup,
        _ => fault.kind,
    };
    findings.fail(CHECK, Fault { kind, ..fault }.context(state));
}
