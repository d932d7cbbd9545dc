//! The command line.

mod backfill;
mod explain;
mod passwords;
mod tail;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::SystemTime,
};

use clap::{
    Args, Parser, Subcommand, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use postrider_event::{BrokerName, LetterId, LetterState, Reason};
use postrider_store::existing::ExistingRows;

pub(crate) use self::{backfill::Backfill, explain::Explain, passwords::PasswordFiles, tail::Tail};

/// Relays outbox events from Postgres to RabbitMQ, in order per key, resuming exactly where it stopped.
#[derive(Parser)]
#[command(
    name = "postrider",
    version,
    after_help = "\
Examples:
  postrider run --postgres postgres://app@localhost/shop --amqp amqp://localhost
  postrider init --postgres postgres://app@localhost/shop > postrider.toml
  postrider check --config postrider.toml
  postrider dlq replay --reason unroutable --rate 500

Exit codes: 0 done, 1 failed, 2 usage, 78 needs a person (bad config, or a hole)."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Global {
    /// The config file. Flags and variables override what it says
    #[arg(long, global = true, env = "POSTRIDER_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The database, as a libpq URL
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_POSTGRES",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub postgres: Option<String>,
    /// The broker, as an AMQP URL
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_AMQP",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub amqp: Option<String>,
    /// The broker's management API, such as http://localhost:15672
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_MANAGEMENT",
        hide_env_values = true,
        value_name = "URL"
    )]
    #[allow(rustdoc::bare_urls, reason = "the comment is the flag's help")]
    pub management: Option<String>,
    #[command(flatten)]
    pub password_files: PasswordFiles,
    /// The outbox table [default: public.outbox]
    #[arg(long, global = true, env = "POSTRIDER_TABLE")]
    pub table: Option<String>,
    /// Relay only `postrider.emit` events, from no table
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_NO_TABLE",
        conflicts_with = "table"
    )]
    pub no_table: bool,
    /// The replication slot [default: postrider]
    #[arg(long, global = true, env = "POSTRIDER_SLOT")]
    pub slot: Option<String>,
    /// The publication [default: postrider]
    #[arg(long, global = true, env = "POSTRIDER_PUBLICATION")]
    pub publication: Option<String>,
    /// Where to serve metrics and the status page [default: 127.0.0.1:9877]
    #[arg(long, global = true, env = "POSTRIDER_LISTEN", value_name = "ADDRESS", value_parser = crate::address::listen_address)]
    pub listen: Option<SocketAddr>,
    /// The format of logs, which go to standard error
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,
    /// The least severe logs to write: error, warn, info or debug
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_LOG_LEVEL",
        default_value = "info",
        value_name = "LEVEL"
    )]
    pub log_level: tracing::Level,
    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    /// The folder that the config's paths are relative to.
    pub(crate) fn config_folder(&self) -> &Path {
        let folder = self.config.as_deref().and_then(Path::parent);
        folder.unwrap_or(Path::new(""))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Relay events. A first run creates the schema, the publication and the slot
    Run {
        /// Drain what is committed now, then exit
        #[arg(long)]
        once: bool,
        #[command(flatten)]
        first_run: FirstRun,
    },
    /// Print a commented config, made from the live table
    Init,
    /// Create the schema, the publication, the slot, and the outbox table if there is none
    Setup {
        /// Print the SQL for an administrator instead of running it
        #[arg(long)]
        print_sql: bool,
        /// Add the grants that this role needs to run the relay
        #[arg(long, requires = "print_sql")]
        role: Option<String>,
        /// Print the least RabbitMQ permissions that this config needs, and do nothing else
        #[arg(long, conflicts_with_all = ["print_sql", "inbox"])]
        print_permissions: bool,
        /// Install only the schema, for the inbox in a consumer's database
        #[arg(long, conflicts_with = "print_sql")]
        inbox: bool,
        #[command(flatten)]
        first_run: FirstRun,
    },
    /// Test the config, both servers and the set-up, and give each problem's fix
    Check {
        /// Check the config alone
        #[arg(long)]
        offline: bool,
    },
    /// Show the state, the lag, retained WAL and dead letters
    Status,
    /// Show the messages that rows would become. It reads rows as JSON Lines, and sends nothing
    #[command(
        after_help = "Example:\n  echo '{\"aggregate_type\": \"order\", \"type\": \"Placed\", \"payload\": {}}' | postrider route"
    )]
    Route {
        /// A file of rows [default: standard input]
        file: Option<PathBuf>,
        /// Take this many rows from the live table instead
        #[arg(long, value_name = "N", conflicts_with = "file")]
        sample: Option<u64>,
    },
    /// Say what became of the events with a key or an id
    Explain(Explain),
    /// Show events and their messages as they commit. It sends nothing, and leaves the relay alone
    Tail(Tail),
    /// Look at, fix, replay or discard dead letters
    #[command(subcommand)]
    Dlq(Box<Dlq>),
    /// Publish rows that are still in the table
    Backfill(Backfill),
    /// After a hole, send the rows that may have been missed, in order, and go on
    Recover {
        /// Say what would be sent and what can't be recovered, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Close the gaps that a reset has left, and send nothing
        #[arg(long, conflicts_with = "dry_run")]
        dismiss: bool,
    },
    /// Go on after a hole without sending what it may have missed
    Reset {
        /// Accept that events may be missing
        #[arg(long, required = true)]
        accept_gap: bool,
    },
    /// Remove what the set-up made for this slot
    Teardown {
        /// Even if that loses undelivered events and dead letters
        #[arg(long)]
        force: bool,
    },
    /// Work with payload schemas
    #[command(subcommand)]
    Contract(Contract),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub(crate) enum Contract {
    /// Exit with 0 if a schema's change is additive, and with 1 if it breaks consumers or may
    Diff { old: PathBuf, new: PathBuf },
}

#[derive(Args)]
pub(crate) struct FirstRun {
    /// What to do with rows that are in the table when the slot is created
    #[arg(long, env = "POSTRIDER_EXISTING_ROWS", value_name = "CHOICE", ignore_case = true, value_parser = existing_rows())]
    pub existing_rows: Option<ExistingRows>,
}

fn existing_rows() -> impl TypedValueParser<Value = ExistingRows> {
    let named = |name: String| ExistingRows::named(&name).ok_or("unknown");
    PossibleValuesParser::new(ExistingRows::ALL.map(ExistingRows::name)).try_map(named)
}

#[derive(Subcommand)]
pub(crate) enum Dlq {
    /// Count dead letters by state, reason and route
    Summary(Selection),
    /// List dead letters, oldest first
    List {
        #[command(flatten)]
        selection: Selection,
        /// List at most this many [default: 50, or all with --all or --json]
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
    },
    /// Show dead letters in full, with their rows
    Show(Selection),
    /// Change the rows that a replay will use, on all routes of their events. The originals are kept
    #[command(
        after_help = "With one id and no option, the row opens as JSON in $VISUAL or $EDITOR.\n\n\
        Examples:\n  postrider dlq edit 17 --set type=OrderPlaced\n  postrider dlq edit 17 --payload-file fixed.json\n  \
        postrider dlq edit --type Placed --dry-run --payload-template '{{ dict(payload, currency=\"EUR\") }}'"
    )]
    Edit(Edit),
    /// Send dead letters through today's routes, in order, and release what they held
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Show what would be sent, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Read each row anew from the outbox table first
        #[arg(long)]
        from_table: bool,
        /// At most this many a second
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        rate: Option<u32>,
        /// Return as soon as the request is recorded
        #[arg(long)]
        no_wait: bool,
    },
    /// Move a broker's dead-letter queue into the table. A replay goes back to the queue that rejected each
    Import {
        /// The dead-letter queue
        #[arg(long)]
        queue: String,
        /// The broker of that queue, where the config leaves a choice
        #[arg(long, value_name = "NAME")]
        broker: Option<BrokerName>,
    },
    /// Drop dead letters for good, and release what they held
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Confirm a discard by filter
        #[arg(long)]
        yes: bool,
        /// Show what would be dropped, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Return as soon as the request is recorded
        #[arg(long)]
        no_wait: bool,
    },
}

#[derive(Args)]
pub(crate) struct Edit {
    #[command(flatten)]
    pub selection: Selection,
    /// Give a column a new value
    #[arg(long, value_name = "COLUMN=VALUE")]
    pub set: Vec<String>,
    /// Make a column NULL
    #[arg(long, value_name = "COLUMN")]
    pub null: Vec<String>,
    /// Replace the payload with this text
    #[arg(long, value_name = "TEXT", conflicts_with = "payload_file")]
    pub payload: Option<String>,
    /// Replace the payload with this file's bytes, or with standard input for `-`
    #[arg(long, value_name = "FILE")]
    pub payload_file: Option<PathBuf>,
    /// Replace each payload with what this template makes of its event
    #[arg(long, value_name = "TEMPLATE", conflicts_with_all = ["payload", "payload_file"])]
    pub payload_template: Option<String>,
    /// Go back to the original row
    #[arg(long, conflicts_with_all = ["set", "null", "payload", "payload_file", "payload_template"])]
    pub revert: bool,
    /// Show what would change, and what a replay would then do
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub(crate) struct Selection {
    /// Dead letters by id
    #[arg(value_name = "ID")]
    pub ids: Vec<LetterId>,
    /// Every dead letter that the other filters allow
    #[arg(long, conflicts_with = "ids")]
    pub all: bool,
    /// Only those in this state
    #[arg(long, ignore_case = true, value_parser = LetterState::ALL.map(LetterState::name))]
    pub state: Option<String>,
    /// Only those with this reason
    #[arg(long, ignore_case = true, value_parser = Reason::ALL.map(Reason::name))]
    pub reason: Option<String>,
    /// Only those of this route
    #[arg(long)]
    pub route: Option<String>,
    /// Only those with this key
    #[arg(long)]
    pub key: Option<String>,
    /// Only those of this type of event
    #[arg(long = "type", value_name = "TYPE")]
    pub kind: Option<String>,
    /// Only those of the event with this id
    #[arg(long, value_name = "ID")]
    pub event_id: Option<String>,
    /// Only those parked since then: 2h, 3days, 2027-01-31 or 2027-01-31T14:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    pub since: Option<SystemTime>,
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = humantime::parse_duration(text)
        .ok()
        .and_then(|duration| SystemTime::now().checked_sub(duration));
    let in_utc = || {
        text.parse::<jiff::civil::DateTime>()
            .and_then(|civil| jiff::tz::Offset::UTC.to_timestamp(civil))
    };
    let exact = || {
        text.parse::<jiff::Timestamp>()
            .or_else(|_| in_utc())
            .ok()
            .map(SystemTime::from)
    };
    ago.or_else(exact)
        .ok_or("write a duration such as 2h, or a time such as 2027-01-31T14:00:00Z")
}
