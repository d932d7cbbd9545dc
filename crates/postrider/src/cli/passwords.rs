//! The flags that give a password without a config file.

use std::path::PathBuf;

use clap::Args;

#[derive(Args, Default)]
pub(crate) struct PasswordFiles {
    /// A file with the database's password, which is read for each connection
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_POSTGRES_PASSWORD_FILE",
        value_name = "FILE"
    )]
    pub postgres_password_file: Option<PathBuf>,
    /// A file with the broker's password, which is read for each connection
    #[arg(
        long,
        global = true,
        env = "POSTRIDER_AMQP_PASSWORD_FILE",
        value_name = "FILE"
    )]
    pub amqp_password_file: Option<PathBuf>,
}
