//! How long the reader sleeps between reads.
//!
//! The walsender writes each message separately, and delivering each at once is most of its cost. So
//! during a backlog the reader sleeps while messages queue in the sockets, but not for so long that the
//! sockets fill and the walsender stops. Each message carries the time at which it was sent, which shows
//! both when the queue has been read and when the walsender stopped. All times are in microseconds.

use std::{ops::Range, time::Duration};

/// A transaction that is sent this long after its commit is part of a backlog.
const BACKLOG: i64 = 5_000;
const SHORTEST: i64 = 200;
const LONGEST: i64 = 30_000;
/// A message that has waited longer than this may have others behind it.
const FRESH: i64 = 1_000;
/// Added to the least delay at each look, so that it follows clocks that drift.
const DRIFT: i64 = 10;

pub(crate) struct Pacer {
    /// By the server's clock.
    last_sent: i64,
    /// How long after its commit the last transaction was sent.
    behind: i64,
    /// From the server's clock to ours, for a message that does not wait.
    least_delay: i64,
    /// The longest pause that the sockets are thought to hold.
    limit: i64,
    /// The last pause by the server's clock, until a message from after it arrives.
    last_pause: Option<Range<i64>>,
}

impl Pacer {
    pub(crate) fn new() -> Self {
        Self {
            last_sent: 0,
            behind: 0,
            least_delay: i64::MAX,
            limit: 1_000,
            last_pause: None,
        }
    }

    pub(crate) fn saw_message(&mut self, sent_at: i64, committed_at: i64) {
        if let Some(pause) = self.last_pause.take_if(|pause| sent_at >= pause.end) {
            let (busy, length) = (
                self.last_sent.saturating_sub(pause.start),
                pause.end - pause.start,
            );
            let limit = if busy >= length * 7 / 8 {
                self.limit + self.limit / 8
            } else {
                busy.max(self.limit / 2)
            };
            self.limit = limit.clamp(SHORTEST, LONGEST);
        }
        (self.last_sent, self.behind) = (sent_at, sent_at.saturating_sub(committed_at));
    }

    /// The server sends one when it has caught up.
    pub(crate) fn saw_keepalive(&mut self) {
        self.behind = 0;
    }

    /// `now` is by any steady clock. A pause adds at most a tenth to how far behind the stream is.
    pub(crate) fn pause(&mut self, now: i64) -> Option<Duration> {
        let delay = now.saturating_sub(self.last_sent);
        self.least_delay = self.least_delay.saturating_add(DRIFT).min(delay);
        let waited = delay.saturating_sub(self.least_delay);
        if self.behind <= BACKLOG || waited > FRESH {
            return None;
        }
        let (start, length) = (
            self.last_sent.saturating_add(waited),
            self.limit.min(self.behind / 10),
        );
        self.last_pause = Some(start..start.saturating_add(length));
        Some(Duration::from_micros(length as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last pause against a server that sends every 10 µs, into sockets that hold `capacity` messages.
    fn settled_pause(capacity: i64, behind: i64) -> i64 {
        let (mut pacer, mut now, mut pause) = (Pacer::new(), 0, 0);
        for _ in 0..100 {
            pacer.saw_message(now, now - behind);
            pause = pacer.pause(now).map_or(0, |pause| pause.as_micros() as i64);
            (1..(pause / 10).min(capacity))
                .for_each(|n| pacer.saw_message(now + n * 10, now - behind));
            now += pause + 10;
        }
        pause
    }

    #[test]
    fn the_pause_grows_to_what_the_sockets_hold_and_is_none_when_caught_up() {
        assert_eq!(settled_pause(10_000, 1_000_000), LONGEST);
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
