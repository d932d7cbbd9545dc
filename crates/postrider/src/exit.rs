//! How the program ends when it does not succeed.

use std::process::ExitCode;

use clap::{CommandFactory, error::ErrorKind};

use crate::cli::Cli;

/// `EX_CONFIG` of sysexits.h: starting again will not help.
pub(crate) fn needs_a_person() -> ExitCode {
    ExitCode::from(78)
}

/// Ends the program as clap does, for a mistake in the arguments that clap can't see.
pub(crate) fn usage_error(message: &str) -> ! {
    Cli::command()
        .error(ErrorKind::MissingRequiredArgument, message)
        .exit()
}
