//! The arguments of `postrider tail`.

use clap::Args;

#[derive(Args)]
#[command(
    after_help = "--table shows one table alone, and --no-table only `postrider.emit` events. \
    --json prints one event on each line.\n\n\
    Example:\n  postrider tail --type OrderPlaced --key 4711"
)]
pub(crate) struct Tail {
    /// Only events of this type. It can be repeated
    #[arg(long = "type", value_name = "TYPE")]
    pub kinds: Vec<String>,
    /// Only events with this key. It can be repeated
    #[arg(long = "key", value_name = "KEY")]
    pub keys: Vec<String>,
    /// Only the messages of this route. It can be repeated
    #[arg(long = "route", value_name = "NAME")]
    pub routes: Vec<String>,
    /// Exit after this many events
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
    /// Give up when this much WAL is unread, since Postgres must keep it
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 30)]
    pub max_lag_bytes: u64,
}
