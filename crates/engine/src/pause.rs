//! How long to wait before trying again.

use std::time::Duration;

use postrider_event::Retry;

const FIRST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_millis(1500);
/// For faults that are not expected to pass soon.
const LONGEST_IF_SLOW: Duration = Duration::from_secs(5);

/// The pause after a fault of this class, which doubles with each of the failures before it.
pub(crate) fn pause_after(retry: Retry, earlier_failures: u32) -> Duration {
    let longest = if retry == Retry::Soon {
        LONGEST
    } else {
        LONGEST_IF_SLOW
    };
    let doubled = FIRST * (1 << earlier_failures.min(10));
    doubled.min(longest)
}
