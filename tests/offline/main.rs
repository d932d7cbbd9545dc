//! Tests that need no server. Most run the real binary on files.

mod client;
mod contracts;
mod manual;
mod payloads;
mod routing;
mod secrets;

const BINARY: &str = env!("CARGO_BIN_EXE_postrider");
