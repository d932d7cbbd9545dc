//! The whole leader as a state machine, with no sockets, clock or runtime.
//!
//! The [`Engine`] decides what to send, send again, store, save and acknowledge, when to skip WAL, when
//! to halt, when a stop is complete, and which of an operator's requests wins. A *driver* does the I/O.
//! The relay is one driver, and the simulation is another.
//!
//! # Calling contract
//!
//! The driver makes one [`Engine`] for each term as leader, and repeats these steps until it is told
//! [`Command::End`]:
//!
//! 1. Call [`Engine::set_time`]. Time never goes back.
//! 2. Report what has happened, through the `handle_*` methods, in any order. Hand in events in commit
//!    order, each once, and only while [`Engine::wants_events`].
//! 3. Call [`Engine::poll_publish`] until it gives nothing. Hand each message to its sink in that order.
//!    A sink gives each message at most one outcome, and outlasts outages by itself.
//! 4. Call [`Engine::poll_command`] until it gives nothing, and carry each command out. A
//!    [`DatabaseRequest`] is tried once, and gets exactly one answer. The engine makes no other meanwhile.
//! 5. Wait until something happens, or until [`Engine::next_deadline`].
//!
//! The driver may drop the engine at any moment, which is a crash: nothing is lost, and what was not yet
//! saved is sent again. Breaking the contract in any other way panics.
//!
//! # Why nothing is lost
//!
//! An event stays in the ledger until each of its messages is confirmed, or is a letter or a spooled message
//! that awaits the next save. A save takes the ledger's progress, those letters, those chunks and the newly
//! scheduled events together.
//! The slot is acknowledged only as far as a save that has succeeded.
//!
//! # Why a key keeps its order
//!
//! Everything of one key waits in one row: first its stored letters, then its messages in memory, and then
//! those in the spool. A message leaves only from the front. Under the default discipline it also waits
//! until the one before it is confirmed. [`KeyState`] names the stages, and `spool.rs` has the argument for
//! the spool.
//!
//! # Events that wait in Postgres
//!
//! They go in with a `Save`. Letters come back through a `Fetch`, and only their ids stay in memory. The
//! spool's chunks come back through an `Unspool`, and memory holds only where each line stands. Scheduled
//! events come back through a `LoadDue`, and memory holds nothing of them until then.

mod acknowledger;
mod bursts;
mod database;
mod engine;
mod flight;
mod health;
mod key;
mod keys;
mod lanes;
mod ledger;
mod letter_line;
mod limits;
mod notes;
mod numbering;
mod outgoing;
mod pacer;
mod pause;
mod phase;
mod ramp;
mod refused;
mod replays;
mod requests;
mod restarts;
mod routes;
#[cfg(test)]
mod samples;
mod schedule;
mod sinks;
mod spool;
mod start;
mod unsaved;
mod usage;
mod verdict;
mod wal_pressure;
mod window;

pub use bursts::BrokerReading;
pub use database::{DatabaseFailure, DatabaseRequest, Probe, Probed, Standbys};
pub use engine::{Command, Engine, UnfitRow};
pub use health::{Health, Load};
pub use key::KeyState;
pub use lanes::Lane;
pub use limits::{Limits, Time};
pub use notes::{Happening, Note};
pub use numbering::{IdSearch, highest_known_id};
pub use phase::{End, Phase};
pub use requests::{Whereabouts, may_edit, may_request};
pub use restarts::{Mode, Restart, Restarts, Stall};
pub use routes::Routes;
pub use start::{Goal, Source, Start};
pub use window::Confirmed;
