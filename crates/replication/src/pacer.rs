//! How long the reader sleeps between reads.
//!
//! The walsender writes each message separately, and delivering each at once is most of its cost. So
//! during a backlog the reader sleeps while messages queue in the sockets, but not for so long that the
//! sockets fill and the walsender stops. Each message carries the time at which it was sent, which shows
//! both when the queue has been read and when the walsender stopped. All times are in microseconds.

use std::{ops::Range, time::Duration};

/// A transaction that is sent this long after its commit is part of a backlog.
const BACKLOG_LAG: i64 = 5_000;
const SHORTEST_LIMIT: i64 = 200;
const FIRST_LIMIT: i64 = 1_000;
const LONGEST_LIMIT: i64 = 30_000;
/// A message that has waited in the sockets for longer than this may have others behind it.
const LONG_WAIT: i64 = 1_000;
/// Each call of [`Pacer::pause`] adds this to the least delay, so that it follows clocks that drift.
const CLOCK_DRIFT: i64 = 10;

pub(crate) struct Pacer {
    /// When the last message was sent, by the server's clock.
    last_sent: i64,
    /// How long after its commit the last transaction was sent.
    lag: i64,
    /// Our clock minus the server's, as a message shows it that did not wait in the sockets.
    least_delay: i64,
    /// The longest pause during which the sockets are thought not to fill.
    limit: i64,
    /// The last pause by the server's clock, until a message from after it arrives.
    last_pause: Option<Range<i64>>,
}

impl Pacer {
    pub(crate) fn new() -> Self {
        Self {
            last_sent: 0,
            lag: 0,
            least_delay: i64::MAX,
            limit: FIRST_LIMIT,
            last_pause: None,
        }
    }

    /// Both times are by the server's clock.
    pub(crate) fn saw_message(&mut self, sent_at: i64, committed_at: i64) {
        if let Some(pause) = self.last_pause.take_if(|pause| sent_at >= pause.end) {
            self.adjust_limit(pause);
        }
        self.last_sent = sent_at;
        self.lag = sent_at.saturating_sub(committed_at);
    }

    /// Raises the limit if the walsender sent throughout the pause, and lowers it if it had to stop.
    fn adjust_limit(&mut self, pause: Range<i64>) {
        let length = pause.end - pause.start;
        let sending_time = self.last_sent.saturating_sub(pause.start);
        let sent_throughout = sending_time >= length * 7 / 8;
        let limit = if sent_throughout {
            self.limit + self.limit / 8
        } else {
            sending_time.max(self.limit / 2)
        };
        self.limit = limit.clamp(SHORTEST_LIMIT, LONGEST_LIMIT);
    }

    /// The server sends a keepalive when it has caught up.
    pub(crate) fn saw_keepalive(&mut self) {
        self.lag = 0;
    }

    /// How long to sleep before the next read. `now` is by any steady clock.
    pub(crate) fn pause(&mut self, now: i64) -> Option<Duration> {
        let delay = now.saturating_sub(self.last_sent);
        self.least_delay = self.least_delay.saturating_add(CLOCK_DRIFT).min(delay);
        let waited = delay.saturating_sub(self.least_delay);
        if self.lag <= BACKLOG_LAG || waited > LONG_WAIT {
            return None;
        }
        let start = self.last_sent.saturating_add(waited);
        // A pause adds at most a tenth to the lag.
        let length = self.limit.min(self.lag / 10);
        self.last_pause = Some(start..start.saturating_add(length));
        Some(Duration::from_micros(length as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last pause against a server that sends every 10 µs, into sockets that hold `capacity` messages.
    fn settled_pause(capacity: i64, lag: i64) -> i64 {
        let mut pacer = Pacer::new();
        let mut now = 0;
        let mut pause = 0;
        for _ in 0..100 {
            pacer.saw_message(now, now - lag);
            pause = pacer.pause(now).map_or(0, |pause| pause.as_micros() as i64);
            for n in 1..(pause / 10).min(capacity) {
                pacer.saw_message(now + n * 10, now - lag);
            }
            now += pause + 10;
        }
        pause
    }

    #[test]
    fn the_pause_grows_to_what_the_sockets_hold_and_is_none_when_caught_up() {
        assert_eq!(settled_pause(10_000, 1_000_000), LONGEST_LIMIT);
        assert!((800..1400).contains(&settled_pause(100, 1_000_000)));
        assert_eq!(settled_pause(10_000, 20_000), 2_000);
        assert_eq!(settled_pause(10_000, 1_000), 0);
    }

    #[test]
    fn there_is_no_pause_while_older_messages_are_being_read() {
        let mut pacer = Pacer::new();
        pacer.saw_message(1_000_000, 0);
        assert!(pacer.pause(0).is_some());
        pacer.saw_message(1_000_100, 0);
        assert_eq!(pacer.pause(5_000), None);
    }
}
