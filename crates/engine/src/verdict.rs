//! The one table from a failure to what happens to its message and its key.

use std::time::Duration;

use postrider_event::{Failure, KeyId, LetterState, Reason, RoutePolicy, Unroutable, Verdict};

use crate::limits::Limits;

const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(300);

#[derive(PartialEq, Eq)]
enum Consequence {
    /// It is tried again by itself, and its key waits.
    Retry,
    /// It waits for an operator, and so does its key.
    Hold,
    /// It waits for an operator, and its key goes on.
    SetAside,
}

fn consequence(reason: Reason, route: &RoutePolicy) -> Consequence {
    match reason {
        Reason::Unroutable if route.unroutable == Unroutable::Hold => Consequence::Retry,
        // No consumer would have seen it, so none can see its key out of order.
        Reason::Unroutable | Reason::NoRoute => Consequence::SetAside,
        Reason::ExchangeMissing | Reason::Forbidden | Reason::PublishFailed => Consequence::Retry,
        Reason::TooLarge
        | Reason::Template
        | Reason::Invalid
        | Reason::Contract
        | Reason::Rejected
        | Reason::Held => Consequence::Hold,
    }
}

/// `key` is the key that the message may hold.
pub(crate) fn after_failure(
    failure: Failure,
    route: &RoutePolicy,
    earlier_attempts: u32,
    key: Option<KeyId>,
    limits: &Limits,
) -> Verdict {
    let consequence = consequence(failure.reason, route);
    let attempts = earlier_attempts.saturating_add(1);
    let is_retried = consequence == Consequence::Retry && attempts < limits.max_attempts;
    let doubled = limits
        .retry_delay
        .saturating_mul(1 << earlier_attempts.min(20));
    let delay = doubled.min(LONGEST_RETRY_DELAY.max(limits.retry_delay));
    Verdict {
        state: if is_retried {
            LetterState::Retrying
        } else {
            LetterState::Dead
        },
        failure,
        attempts,
        retry_in: is_retried.then_some(delay),
        holds: key.filter(|_| consequence != Consequence::SetAside),
    }
}

/// For a message that is stored only because of the letters before it.
pub(crate) fn behind_letters(key: KeyId) -> Verdict {
    Verdict {
        state: LetterState::Held,
        failure: Failure::new(Reason::Held, "an earlier event of its key is parked"),
        attempts: 0,
        retry_in: None,
        holds: Some(key),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(reason: Reason, unroutable: Unroutable, earlier_attempts: u32) -> Verdict {
        let route = RoutePolicy {
            unroutable,
            ..RoutePolicy::default()
        };
        after_failure(
            Failure::new(reason, ""),
            &route,
            earlier_attempts,
            Some(KeyId(1)),
            &Limits::default(),
        )
    }

    #[test]
    fn an_unroutable_message_holds_its_key_only_if_its_route_says_so() {
        assert_eq!(verdict(Reason::Unroutable, Unroutable::Park, 0).holds, None);
        assert_eq!(
            verdict(Reason::Unroutable, Unroutable::Hold, 0).holds,
            Some(KeyId(1))
        );
    }

    #[test]
    fn retries_slow_down_and_end_at_the_last_attempt() {
        let pause =
            |attempts| verdict(Reason::ExchangeMissing, Unroutable::Park, attempts).retry_in;
        let seconds = [0, 1, 8, 9].map(|attempts| pause(attempts).map(|pause| pause.as_secs()));
        assert_eq!(seconds, [Some(1), Some(2), Some(256), None]);
    }
}
