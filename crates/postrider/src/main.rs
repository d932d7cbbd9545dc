//! The `postrider` command.

mod address;
mod cli;
mod commands;
mod config;
mod exit;
mod http;
mod http_client;
mod output;
mod progress;
mod rows;
mod shell;
mod telemetry;

use std::process::ExitCode;

use clap::Parser;

/// clap quotes an argument that it does not expect, which may be a URL with its password.
fn usage_error(mistake: &clap::Error) -> ExitCode {
    let text = mistake.to_string();
    if !mistake.use_stderr() || !text.contains("://") {
        mistake.exit();
    }
    for line in text.lines() {
        eprintln!("{}", output::inert(&output::without_login(line)));
    }
    ExitCode::from(mistake.exit_code() as u8)
}

// One thread is enough, and keeps a lone event from waiting for a hand-over between threads.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = match cli::Cli::try_parse() {
        Ok(cli) => cli,
        Err(mistake) => return usage_error(&mistake),
    };
    telemetry::logs::install(&cli.global);
    let tasks = tokio::task::LocalSet::new();
    let fault = match tasks.run_until(Box::pin(commands::execute(cli))).await {
        Ok(code) => return code,
        Err(fault) => fault,
    };
    telemetry::logs::fatal(&fault);
    if fault.needs_a_person() {
        exit::needs_a_person()
    } else {
        ExitCode::FAILURE
    }
}
