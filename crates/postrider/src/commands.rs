//! One module for each command.

mod backfill;
mod check;
mod contract;
mod dlq;
mod init;
mod lifecycle;
mod route;
mod run;
mod status;

use std::process::ExitCode;

use clap::CommandFactory;
use postrider_event::Result;

use crate::{
    cli::{Cli, Command, Contract},
    config::Config,
    output,
};

pub(crate) async fn execute(Cli { command, global }: Cli) -> Result<ExitCode> {
    let (config, json) = (|| Config::load(&global), global.json);
    match command {
        Command::Run { once, first_run } => {
            run::run(config()?, once, first_run.existing_rows, json).await?
        }
        Command::Init => init::init(&config()?).await?,
        Command::Contract(Contract::Diff { old, new }) => return contract::diff(&old, &new, json),
        Command::Setup { inbox: true, .. } => lifecycle::setup_inbox(&config()?).await?,
        Command::Setup {
            print_sql,
            role,
            first_run,
            ..
        } => lifecycle::setup(&config()?, first_run.existing_rows, print_sql, role).await?,
        Command::Check { offline } => return Ok(check::check(config(), offline, json).await),
        Command::Status => status::status(&config()?, json).await?,
        Command::Route { file, sample } => {
            return route::route(&config()?, file, sample, json).await;
        }
        Command::Dlq(command) => return dlq::dlq(&config()?, command, json).await,
        Command::Backfill { condition } => backfill::backfill(&config()?, condition, json).await?,
        Command::Reset { accept_gap: _ } => lifecycle::reset(&config()?, json).await?,
        Command::Teardown { force } => lifecycle::teardown(&config()?, force).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "postrider", &mut script);
            output::raw(&String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}
