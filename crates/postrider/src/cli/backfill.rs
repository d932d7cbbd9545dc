//! The arguments of `postrider backfill`.

use std::num::NonZeroU32;

use clap::Args;
use postrider_event::BrokerName;

#[derive(Args)]
#[command(after_help = "\
Examples:
  postrider backfill --where \"created_at >= now() - interval '2 hours'\"
  postrider backfill --queue search --rate 500")]
pub(crate) struct Backfill {
    /// An SQL condition on the rows [default: all rows]
    #[arg(long = "where", value_name = "CONDITION")]
    pub condition: Option<String>,
    /// Send only this route's messages. It can be repeated
    #[arg(long = "route", value_name = "NAME")]
    pub routes: Vec<String>,
    /// Send only to this queue, as for a new consumer
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub queue: Option<String>,
    /// The broker of that queue, where the config leaves a choice
    #[arg(long, value_name = "NAME", requires = "queue")]
    pub broker: Option<BrokerName>,
    /// Send at most this many messages a second
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU32>,
    /// Count what would be sent, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Drop the unfinished backfill with this number, which `status` shows
    #[arg(long, value_name = "ID", conflicts_with_all = ["condition", "routes", "queue", "rate", "dry_run"])]
    pub abandon: Option<i64>,
}
