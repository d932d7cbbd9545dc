//! Lets a burst reach the full window in steps.
//!
//! If a queue turns out to be full, every message that was under way is a repeat for its siblings. The
//! first nacks come back within a step or two, and the rest of the burst is then held back. The steps go
//! by time and not by confirms, so that a queue which confirms nothing does not hold up the others.

use std::time::Duration;

use crate::limits::Time;

/// How often the limit doubles.
const STEP: Duration = Duration::from_millis(50);
/// A burst is over once the first limit has been enough for this long.
const CALM: Duration = Duration::from_secs(1);

pub(crate) struct Ramp {
    first_limit: usize,
    burst: Option<Burst>,
}

#[derive(Clone, Copy)]
struct Burst {
    began: Time,
    last_seen: Time,
}

impl Ramp {
    pub(crate) fn new(first_limit: usize) -> Self {
        Self {
            first_limit,
            burst: None,
        }
    }

    /// Fails with the time of the next step, if no message may join those that are unanswered.
    pub(crate) fn admit(&mut self, unanswered: usize, now: Time) -> Result<(), Time> {
        if unanswered < self.first_limit {
            return Ok(());
        }
        let ongoing = self.burst.filter(|burst| now <= burst.last_seen + CALM);
        let began = ongoing.map_or(now, |burst| burst.began);
        self.burst = Some(Burst {
            began,
            last_seen: now,
        });
        let steps = ((now - began).as_millis() / STEP.as_millis()) as u32;
        if unanswered.checked_shr(steps).unwrap_or(0) < self.first_limit {
            return Ok(());
        }
        Err(began + STEP * (steps + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_doubles_with_each_step_and_starts_over_after_a_calm() {
        let mut ramp = Ramp::new(100);
        assert_eq!(ramp.admit(99, Time::ZERO), Ok(()));
        assert_eq!(ramp.admit(100, Time::ZERO), Err(STEP));
        assert_eq!(ramp.admit(199, STEP), Ok(()));
        assert_eq!(ramp.admit(200, STEP), Err(STEP * 2));
        assert_eq!(ramp.admit(1_000_000, CALM), Ok(()));
        assert_eq!(ramp.admit(100, CALM * 3), Err(CALM * 3 + STEP));
    }
}
