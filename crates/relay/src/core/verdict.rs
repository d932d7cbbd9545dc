//! The one table from a failure to what happens to its message and its key.

use std::time::Duration;

use postrider_event::{Failure, KeyId, LetterState, Reason, RoutePolicy, Unroutable, Verdict};

use super::Limits;

const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(300);

/// `lane` is the lane that the message may hold.
pub(super) fn after_failure(
    failure: Failure,
    route: &RoutePolicy,
    attempts_before: u32,
    lane: Option<KeyId>,
    limits: &Limits,
) -> Verdict {
    let (may_pass, holds_key) = match failure.reason {
        Reason::Unroutable if route.unroutable == Unroutable::Hold => (true, true),
        // No consumer would have seen it, so none can see its key out of order.
        Reason::Unroutable | Reason::NoRoute => (false, false),
        Reason::ExchangeMissing | Reason::Forbidden | Reason::PublishFailed => (true, true),
        Reason::TooLarge
        | Reason::Template
        | Reason::Invalid
        | Reason::Contract
        | Reason::Rejected
        | Reason::Held => (false, true),
    };
    let attempts = attempts_before.saturating_add(1);
    let delay = limits
        .retry_delay
        .saturating_mul(1 << attempts_before.min(20))
        .min(LONGEST_RETRY_DELAY.max(limits.retry_delay));
    let retry_in = (may_pass && attempts < limits.max_attempts).then_some(delay);
    let state = if retry_in.is_some() {
        LetterState::Retrying
    } else {
        LetterState::Dead
    };
    Verdict {
        state,
        failure,
        attempts,
        retry_in,
        holds: lane.filter(|_| holds_key),
    }
}

pub(super) fn held(lane: KeyId) -> Verdict {
    let failure = Failure::new(Reason::Held, "an earlier event of its key is parked");
    Verdict {
        state: LetterState::Held,
        failure,
        attempts: 0,
        retry_in: None,
        holds: Some(lane),
    }
}
