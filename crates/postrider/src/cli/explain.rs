//! The arguments of `postrider explain`.

use clap::{ArgGroup, Args};

#[derive(Args)]
#[command(
    group = ArgGroup::new("events").required(true).multiple(true),
    after_help = "Example:\n  postrider explain --key 4711 --management http://localhost:15672"
)]
pub(crate) struct Explain {
    /// The events with this key
    #[arg(long, group = "events")]
    pub key: Option<String>,
    /// The event with this id
    #[arg(long, group = "events")]
    pub id: Option<String>,
    /// Show this many of each table's newest rows, and as many other events that wait
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    pub limit: u32,
}
