//! One module for each command.

mod backfill;
mod check;
mod contract;
mod dlq;
mod explain;
mod init;
mod lifecycle;
mod recover;
mod route;
mod run;
mod status;
mod tail;
mod temporary_slot;

use std::process::ExitCode;

use clap::CommandFactory;
use postrider_event::Result;
use postrider_relay::Mode;

use self::{check::Scope, lifecycle::Undelivered};
use crate::{
    cli::{Cli, Command, Contract},
    config::{Config, Servers},
    output::{self, Format},
};

pub(crate) async fn execute(Cli { command, global }: Cli) -> Result<ExitCode> {
    // Not every command needs a config, and `check` reports a bad one as a finding.
    let config = || Config::load(&global);
    let format = if global.json {
        Format::Json
    } else {
        Format::Text
    };
    match command {
        Command::Run { once, first_run } => {
            let mode = if once { Mode::Once } else { Mode::Forever };
            run::run(&global, mode, first_run.existing_rows, format).await?;
        }
        Command::Init => init::init(&config()?).await?,
        Command::Contract(Contract::Diff { old, new }) => {
            return contract::diff(&old, &new, format);
        }
        Command::Setup {
            print_permissions: true,
            ..
        } => lifecycle::print_permissions(&config()?, format),
        Command::Setup { inbox: true, .. } => lifecycle::setup_inbox(&config()?).await?,
        Command::Setup {
            print_sql: true,
            role,
            first_run,
            ..
        } => {
            lifecycle::print_setup_sql(&config()?, first_run.existing_rows, role.as_deref())
                .await?;
        }
        Command::Setup { first_run, .. } => {
            lifecycle::setup(&config()?, first_run.existing_rows).await?
        }
        Command::Check { offline } => {
            let (scope, servers) = if offline {
                (Scope::ConfigOnly, Servers::NotNeeded)
            } else {
                (Scope::WithServers, Servers::Needed)
            };
            let config = Config::load_for(&global, servers);
            return Ok(check::check(config, scope, format).await);
        }
        Command::Status => status::status(&config()?, format).await?,
        Command::Route { file, sample } => {
            let servers = match sample {
                Some(_) => Servers::Needed,
                None => Servers::NotNeeded,
            };
            let config = Config::load_for(&global, servers)?;
            return route::route(&config, file, sample, format).await;
        }
        Command::Explain(wanted) => {
            return Box::pin(explain::explain(global, wanted, format)).await;
        }
        Command::Tail(arguments) => Box::pin(tail::tail(global, arguments, format)).await?,
        Command::Dlq(command) => return dlq::dlq(&config()?, *command, format).await,
        Command::Backfill(arguments) => backfill::backfill(&config()?, arguments, format).await?,
        Command::Recover { dry_run: true, .. } => recover::preview(&config()?, format).await?,
        Command::Recover { dismiss: true, .. } => recover::dismiss(&config()?, format).await?,
        Command::Recover { .. } => recover::recover(&config()?, format).await?,
        Command::Reset { accept_gap: _ } => lifecycle::reset(&config()?, format).await?,
        Command::Teardown { force } => {
            let undelivered = if force {
                Undelivered::Lose
            } else {
                Undelivered::Refuse
            };
            lifecycle::teardown(&config()?, undelivered).await?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "postrider", &mut script);
            output::raw(&String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}
