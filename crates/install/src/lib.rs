//! Finds the programs that the tests and the demo need, and installs those that are missing.
//!
//! It is apart from the testkit so that xtask, which compiles before anything else, can install the
//! servers while the rest compiles.

mod command;
mod package;
mod programs;
mod release;
mod scripts;
mod system;

pub use command::{checked, repository};
pub use package::SERVERS_VARIABLE;
pub use programs::{
    RabbitMqFolders, chromium, faketime, openssl, pgbouncer, postgres, postgres_version,
    prometheus, rabbitmq,
};
pub use release::FirstRelease;
pub use scripts::{Node, node_for, python_for};
pub use system::installed;
