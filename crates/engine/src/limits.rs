//! The bounds that a config sets.

use std::time::Duration;

use postrider_event::CHUNK_MESSAGES;

use crate::usage::Usage;

/// The time since some fixed moment.
pub type Time = Duration;

/// The bounds that the engine keeps.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many messages may be read and not yet settled. A crash repeats at most 1.5 times this.
    pub window_events: usize,
    /// How many bytes of rows and messages may be in memory.
    pub window_bytes: usize,
    /// How often a message is tried before it is `dead`.
    pub max_attempts: u32,
    /// How many dead letters may hold keys. With 0, none does.
    pub max_held: usize,
    /// How many bytes may wait in the spool. With 0, events wait in the WAL.
    pub max_spool_bytes: u64,
    /// The pause before the second attempt. It doubles each time.
    pub retry_delay: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            window_events: 4000,
            window_bytes: 8 << 20,
            max_attempts: 10,
            max_held: 100_000,
            max_spool_bytes: 10 << 30,
            retry_delay: Duration::from_secs(1),
        }
    }
}

impl Limits {
    /// How many messages may have been sent without being saved as settled, which a crash would repeat.
    pub(crate) fn repeatable(&self) -> usize {
        self.window_events * 3 / 2
    }

    /// How many messages a burst begins with.
    pub(crate) fn first_of_burst(&self) -> usize {
        (self.window_events / 16).max(4)
    }

    /// How many messages must wait in a lane for it to ask for a burst.
    pub(crate) fn least_for_burst(&self) -> usize {
        (self.window_events / 128).clamp(2, 32)
    }

    /// How many letters may hold keys before a message that fails must wait. The letters that only wait
    /// behind others stop at `max_held`, so that one busy key can't use up the room of all.
    pub(crate) fn most_holds(&self) -> usize {
        if self.max_spool_bytes == 0 {
            self.max_held
        } else {
            self.max_held.saturating_mul(2)
        }
    }

    /// How much of the spool may be in memory for one sink's shared lines, and as much for its keys' lines.
    pub(crate) fn window(&self) -> Usage {
        Usage {
            messages: self.window_events,
            bytes: self.window_bytes,
        }
    }

    /// The size at which a chunk is full.
    pub(crate) fn chunk(&self) -> Usage {
        Usage {
            messages: (self.window_events / 62).clamp(2, CHUNK_MESSAGES),
            bytes: (self.window_bytes / 64).clamp(1, 1 << 20),
        }
    }

    /// How many keys a line of the spool remembers exactly.
    pub(crate) fn exact_keys(&self) -> usize {
        (self.window_events * 4).min(1 << 16)
    }

    /// How many stored letters may be in memory. They have a budget of their own, so that a window
    /// full of events that wait for them can't stop them.
    pub(crate) fn loaded_letters(&self) -> usize {
        (self.window_events / 4).max(1)
    }

    /// How many bytes those letters may have.
    pub(crate) fn loaded_bytes(&self) -> usize {
        (self.window_bytes / 2).max(1)
    }

    /// How many of those letters may belong to one key.
    pub(crate) fn loaded_per_key(&self) -> usize {
        (self.window_events / 16).max(2)
    }
}
