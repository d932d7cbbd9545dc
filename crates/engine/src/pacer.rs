//! Spaces the tries that nothing has paid for, by how much the last one led to.

use std::time::Duration;

use crate::limits::Time;

const SHORTEST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_millis(100);
/// A turn that led to this many successes was worth its nack, so the next may come sooner.
const WORTHWHILE: u32 = 32;
/// After this long without a nack, the next one is likely to be a passing one.
const FORGET_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Pacer {
    pause: Duration,
    next_turn: Time,
    successes: u32,
    last_nack: Option<Time>,
}

impl Pacer {
    pub(crate) fn handle_nack(&mut self, now: Time) {
        let last_nack = self.last_nack.replace(now);
        if last_nack.is_none_or(|last| now > last + FORGET_AFTER) {
            self.pause = SHORTEST;
            self.next_turn = now + SHORTEST;
        }
    }

    pub(crate) fn handle_success(&mut self) {
        self.successes = self.successes.saturating_add(1);
    }

    pub(crate) fn next_turn(&self) -> Time {
        self.next_turn
    }

    /// Returns false if it is too early.
    pub(crate) fn take_turn(&mut self, now: Time) -> bool {
        if now < self.next_turn {
            return false;
        }
        let pause = if std::mem::take(&mut self.successes) >= WORTHWHILE {
            self.pause / 2
        } else {
            self.pause * 2
        };
        self.pause = pause.clamp(SHORTEST, LONGEST);
        self.next_turn = now + self.pause;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_while_turns_lead_to_little_and_shrink_when_they_lead_to_much() {
        let mut pacer = Pacer::default();
        pacer.handle_nack(Time::ZERO);
        let pauses = [0, 0, 0, 0, 31, 32, 32].map(|successes| {
            for _ in 0..successes {
                pacer.handle_success();
            }
            let now = pacer.next_turn();
            assert!(pacer.take_turn(now) && !pacer.take_turn(now));
            (pacer.next_turn() - now).as_millis()
        });
        assert_eq!(pauses, [20, 40, 80, 100, 100, 50, 25]);
    }
}
