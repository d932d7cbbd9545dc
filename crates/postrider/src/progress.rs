//! Shows how far a long command has got.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use postrider_relay::StatusBoard;

const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_LOG_LINE: u64 = 25;

/// A bar on standard error, if that is a terminal.
pub(crate) fn bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg}  {eta} left")
        .expect("the template is valid");
    ProgressBar::new(total)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

/// Shows the board's drain while `work` runs: as a bar, or without a terminal as a log line now and then.
pub(crate) async fn show_during<T>(board: &StatusBoard, work: impl Future<Output = T>) -> T {
    let show = async {
        let mut bar = None;
        for tick in 1_u64.. {
            tokio::time::sleep(TICK).await;
            let status = board.read();
            let Some(drain) = status.drain else {
                bar = None;
                continue;
            };
            let bar = bar.get_or_insert_with(|| self::bar(drain.total));
            bar.set_length(drain.total);
            bar.set_position(drain.done);
            bar.set_message(format!("{} published", status.published));
            if bar.is_hidden() && tick % TICKS_PER_LOG_LINE == 0 {
                tracing::info!(
                    percent = (drain.done * 100 / drain.total.max(1)).min(100),
                    published = status.published,
                    "draining"
                );
            }
        }
        unreachable!("the ticks never end")
    };
    tokio::select! {
        outcome = work => outcome,
        never = show => never,
    }
}
