//! Dead letters, as the engine makes them and gets them back.

use std::{sync::Arc, time::Duration};

use crate::{Failure, KeyId, Record, RouteId, Sink};

/// A dead letter's id. Among the letters of one key, it rises in commit order.
pub type LetterId = i64;

/// What a dead letter is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LetterState {
    /// An operator.
    Dead,
    /// Its next attempt.
    Retrying,
    /// An earlier event of its key.
    Held,
}

impl LetterState {
    /// Every state.
    pub const ALL: [Self; 3] = [Self::Dead, Self::Retrying, Self::Held];

    /// The name that is stored and shown.
    pub fn name(self) -> &'static str {
        match self {
            Self::Dead => "dead",
            Self::Retrying => "retrying",
            Self::Held => "held",
        }
    }
}

/// Where a message stands after a failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// What it now waits for.
    pub state: LetterState,
    /// What went wrong.
    pub failure: Failure,
    /// How often it has been tried.
    pub attempts: u32,
    /// How long until the next attempt.
    pub retry_in: Option<Duration>,
    /// The key that must wait for it.
    pub holds: Option<KeyId>,
}

/// A message that becomes a dead letter.
#[derive(Clone, Debug)]
pub struct NewLetter {
    /// The original record.
    pub record: Arc<Record>,
    /// The route that failed. Empty if none matched.
    pub route: RouteId,
    /// The other routes that took the same record.
    pub other_routes: Vec<RouteId>,
    /// Whether it stands for its own route alone.
    pub is_for_one_route: bool,
    /// Where it stands.
    pub verdict: Verdict,
}

/// What the leader did with a stored letter.
#[derive(Clone, Debug)]
pub enum Change {
    /// It was delivered or discarded.
    Remove,
    /// It is to be sent as soon as the letters before it are out of the way.
    Queue,
    /// These routes have taken it, and others have yet to.
    ReachRoutes(Vec<RouteId>),
    /// It failed again.
    Fail(Verdict),
}

/// Which version of which letter the leader acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    /// The letter.
    pub id: LetterId,
    /// How many requests it had had.
    pub number: i32,
}

/// What an operator has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Send the letter through today's routes.
    Replay,
    /// Drop it.
    Discard,
}

impl Request {
    /// Every request.
    pub const ALL: [Self; 2] = [Self::Replay, Self::Discard];

    /// The name that is stored and shown.
    pub fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::Discard => "discard",
        }
    }
}

/// When a stored letter's request or retry is to be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// It has neither.
    Never,
    /// Its time has yet to come.
    Later,
    /// Its time has come.
    Now,
}

/// A stored letter, as the leader needs it.
#[derive(Clone, Debug)]
pub struct Letter {
    /// Its id and version.
    pub revision: Revision,
    /// The key that waits for it.
    pub holds: Option<KeyId>,
    /// What an operator has asked for.
    pub request: Option<Request>,
    /// When that, or its next retry, is to happen.
    pub due: Due,
    /// How often it has been tried.
    pub attempts: u32,
    /// The route that failed.
    pub route: RouteId,
    /// The routes that already have its event.
    pub other_routes: Vec<RouteId>,
    /// Its record, as edited.
    pub record: Arc<Record>,
}

/// A stored letter that a key waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    /// The letter.
    pub id: LetterId,
    /// The key.
    pub key: KeyId,
    /// The route that failed.
    pub route: RouteId,
    /// Whether it is known to stand for that route alone.
    pub is_for_one_route: bool,
    /// Whether it waits for more than the letters before it.
    pub blocked: bool,
    /// None unless the routes have changed since it was stored. It then lists those that have its event.
    pub rerouted_past: Option<Vec<RouteId>>,
}

/// Which letters the leader wants to look at.
#[derive(Clone, Debug, Default)]
pub struct Fetch {
    /// Held letters whose turn has come.
    pub released: Vec<LetterId>,
    /// How many letters to add whose request or retry is due.
    pub due: usize,
    /// Letters that it is already working on.
    pub busy: Vec<LetterId>,
    /// No letter is added after their records have reached this size.
    pub bytes: usize,
    /// Which of the letters that are due it wants.
    pub scope: Scope,
    /// A letter counts for the sink that its route has here, or else for the one that the route had.
    pub homes: Vec<RouteHome>,
}

/// Where the route with one [`destination`](crate::RouteTraits::destination) sends today.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteHome {
    /// What the route is recognised by.
    pub destination: u64,
    /// Its sink.
    pub sink: Sink,
}

/// Which letters may be sent. While its sink takes nothing, a letter stays where operators can still edit it.
/// It can always be discarded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// Those of any sink.
    #[default]
    All,
    /// All but those of these sinks.
    Except(Vec<Sink>),
    /// None.
    OnlyDiscards,
}

impl Scope {
    /// Whether letters of this sink may be sent.
    pub fn includes(&self, sink: Sink) -> bool {
        match self {
            Self::All => true,
            Self::Except(sinks) => !sinks.contains(&sink),
            Self::OnlyDiscards => false,
        }
    }
}

/// The answer to a [`Fetch`].
#[derive(Clone, Debug, Default)]
pub struct Fetched {
    /// Oldest first.
    pub letters: Vec<Letter>,
    /// Released letters that someone has deleted from the table.
    pub missing: Vec<LetterId>,
}
