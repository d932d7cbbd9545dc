//! Outlasts outages: takes the slot, leads, and starts over.

use futures_util::{StreamExt, stream::FuturesUnordered};
use postrider_delivery::Brokers;
use postrider_engine::{Mode, Restart, Restarts, Stall};
use postrider_event::{Fault, FaultKind, Result};
use tokio::{sync::watch, time::Instant};

use crate::{
    config::RelayConfig,
    instruments::reconnects,
    status::{State, StatusBoard},
    stop::{Stop, Wish},
    takeover::Candidate,
    term::{Leader, Next},
};

/// Relays until something other than [`Wish::Run`] is wished for. Once it has started, only [`Mode::Once`] ever
/// fails. `restarts` is kept from one config to the next, so that a reload does not count as a first start.
pub async fn run(
    config: &RelayConfig,
    restarts: &mut Restarts,
    board: &StatusBoard,
    wishes: watch::Receiver<Wish>,
) -> Result<()> {
    let mode = restarts.mode();
    let stop = Stop(wishes);
    let mut candidate = Candidate::new(config, mode, board);
    let mut leader = Leader::new(config, mode, board, stop.clone())?;

    // A wrong broker password should not leave a new slot behind, retaining WAL.
    stop.or(try_logins(&config.delivery, restarts))
        .await
        .transpose()?;
    loop {
        let began = Instant::now();
        let next = match stop.or(Box::pin(candidate.take_slot(restarts))).await {
            Some(Ok((connection, taken))) => {
                match Box::pin(leader.lead(connection, taken, restarts)).await {
                    // The next takeover meets the same hole, and recovers from it if the config says so.
                    Err(fault) if fault.kind == FaultKind::Hole && mode == Mode::Once => {
                        Ok(Next::StartOver)
                    }
                    next => next,
                }
            }
            Some(Err(fault)) => Err(fault),
            None => Ok(Next::Exit),
        };
        let fault = match next {
            Ok(Next::Exit) => return Ok(()),
            Ok(Next::StartOver) => continue,
            Ok(Next::Stuck(circumstances, fault)) => {
                candidate.remember_halt(circumstances, fault.clone());
                fault
            }
            Err(fault) => fault,
        };
        leader.forget_recognised_ids();
        match restarts.handle_fault(&fault, began.elapsed()) {
            Restart::Never => return Err(fault),
            Restart::AtOnce => tracing::warn!("{fault}"),
            Restart::After(pause, stall) => {
                show_stall(board, stall, &fault);
                stop.or(tokio::time::sleep(pause)).await;
            }
        }
    }
}

/// Fails if the relay should exit. One that runs for ever does so only if every broker refuses it, and waits for
/// no second answer, so that one broker can't keep it from serving the others.
async fn try_logins(brokers: &Brokers, restarts: &Restarts) -> Result<()> {
    if restarts.mode() == Mode::Once {
        return brokers.try_logins().await;
    }
    let mut logins: FuturesUnordered<_> = brokers
        .in_use()
        .map(|settings| settings.try_login())
        .collect();
    let mut outcome = Ok(());
    while let Some(login) = logins.next().await {
        match login {
            Err(fault) if restarts.is_fatal(&fault) => outcome = Err(fault),
            Err(_) | Ok(()) => return Ok(()),
        }
    }
    outcome
}

fn show_stall(board: &StatusBoard, stall: Stall, fault: &Fault) {
    let state = match stall {
        Stall::Starting => State::Starting,
        Stall::Reconnecting => State::Reconnecting,
        Stall::Blocked => State::Blocked,
        Stall::Halted => State::Halted,
    };
    let was_connected = matches!(
        board.read().state,
        State::Streaming | State::Blocked | State::Standby
    );
    if state == State::Reconnecting && was_connected {
        reconnects("postgres").increment(1);
    }
    board.enter(state, Some(fault));
}
