//! What a leader asks of its SQL connection. It runs one job at a time.
//!
//! A job is tried until it succeeds, and on a new connection if need be. Giving up would end the leader's
//! term, and the next term would publish again all that was not yet saved.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use postrider_checkpoint::{Annex, Lease};
use postrider_delivery::Pauses;
use postrider_event::{
    Fault, FaultKind, Fetch, Fetched, KeyId, LetterId, Lsn, Record, Relation, Result, Save,
};
use postrider_outbox::{Plan, source_name};
use postrider_postgres::{Connection, within};
use postrider_replication::{Owner, Shape, owner_of, slot};
use postrider_store::{
    existing,
    leader::{self, Bookmark},
};
use tokio::time::Instant;
use tokio_postgres::types::Type;

use crate::{Mode, instruments::reconnects};

/// After this long without an answer, the server is asked whether it is still at work.
const SILENCE: Duration = Duration::from_secs(10);
const RECONNECT_DEADLINE: Duration = Duration::from_secs(8);
/// A job that keeps failing for this long counts as blocked.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long `--once` and a backfill put up with a job that keeps failing.
pub(crate) const BATCH_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) enum Job {
    Save(Save, Annex),
    Fetch(Fetch),
    /// Looks for holes, lost leadership, requests, and letters that were deleted.
    Probe {
        has_acknowledged: bool,
        awaited: Vec<(LetterId, KeyId)>,
    },
    /// Finds whose rows a relation in the stream holds.
    Identify(Shape),
    ReadExisting(u64),
}

pub(crate) enum Done {
    Saved(Save, Annex, Vec<LetterId>),
    Fetched(Fetched, Option<Duration>),
    Probed {
        slot_holder: Option<i32>,
        next_due: Option<Duration>,
        standbys: Option<(Lsn, Lsn)>,
        deleted: Vec<(LetterId, KeyId)>,
    },
    /// With whether the relation is certainly that table's.
    Identified(u32, Option<(Arc<Relation>, bool)>),
    ReadExisting(Vec<Record>),
}

/// A connection, and the server process behind it.
struct Session {
    connection: Connection,
    backend_pid: i32,
}

impl Session {
    async fn new(connection: Connection) -> Result<Rc<Self>> {
        let backend_pid = connection.row("SELECT pg_backend_pid()", &[]).await?.get(0);
        Ok(Rc::new(Self {
            connection,
            backend_pid,
        }))
    }

    /// Resolves once the server has had nothing to do for this session for `limit`, though an answer is awaited.
    async fn silence(&self, limit: Duration) {
        let sql =
            "SELECT FROM pg_stat_activity WHERE pid = $1 AND (state_change > now() - $2 * interval '1 second'
            OR state = 'active' AND wait_event_type IS DISTINCT FROM 'Client')";
        let is_at_work = async || {
            let parameters = [
                (&self.backend_pid as _, Type::INT4),
                (&limit.as_secs_f64() as _, Type::FLOAT8),
            ];
            Ok(!self
                .connection
                .sibling()
                .await?
                .rows(sql, &parameters)
                .await?
                .is_empty())
        };
        loop {
            tokio::time::sleep(limit).await;
            match within(
                RECONNECT_DEADLINE,
                "looking at a slow statement",
                is_at_work(),
            )
            .await
            {
                Ok(true) => {}
                // The server is alive, though it has no connection to spare.
                Err(fault) if fault.is("53300") => {}
                Ok(false) | Err(_) => return,
            }
        }
    }
}

/// What a leader's jobs run on.
pub(crate) struct Database<'a> {
    session: RefCell<Rc<Session>>,
    plan: &'a Plan,
    pub lease: &'a Lease,
    mode: Mode,
    /// The first request or retry that is due. Each probe looks for it from the start.
    bookmark: Cell<Bookmark>,
    /// Whether the current try may have stored letters.
    is_committing: Cell<bool>,
    obstacle: RefCell<Option<Fault>>,
}

impl<'a> Database<'a> {
    pub(crate) async fn new(
        connection: Connection,
        plan: &'a Plan,
        lease: &'a Lease,
        mode: Mode,
    ) -> Result<Self> {
        Ok(Self {
            session: Session::new(connection).await?.into(),
            plan,
            lease,
            mode,
            bookmark: Bookmark::START.into(),
            is_committing: false.into(),
            obstacle: None.into(),
        })
    }

    fn session(&self) -> Rc<Session> {
        self.session.borrow().clone()
    }

    /// Runs `work` once, on the connection of the moment.
    pub(crate) async fn with<T>(&self, work: impl AsyncFnOnce(&Connection) -> T) -> T {
        work(&self.session().connection).await
    }

    /// Why the current job keeps failing, if it does.
    pub(crate) fn obstacle(&self) -> Option<Fault> {
        self.obstacle.borrow().clone()
    }

    /// Fails only if this leader's term must end.
    pub(crate) async fn run(&self, mut job: Job) -> Result<Done> {
        let started = Instant::now();
        let mut pauses = Pauses::default();
        let mut silence_limit = SILENCE;
        loop {
            let session = self.session();
            self.is_committing.set(false);
            let (fault, is_lost) = tokio::select! {
                outcome = self.work(&session.connection, &mut job) => match outcome {
                    Ok(done) => {
                        self.obstacle.take();
                        return Ok(done);
                    }
                    Err(fault) if matches!(fault.kind, FaultKind::Hole | FaultKind::Superseded) => return Err(fault),
                    Err(fault) => (fault, !is_alive(&session.connection).await),
                },
                () = session.silence(silence_limit) => {
                    // A large save over a slow link looks the same, so the next try gets longer.
                    silence_limit *= 2;
                    (Fault::transient("the Postgres connection went silent"), true)
                }
            };
            if is_lost {
                if self.is_committing.get() {
                    return Err(fault);
                }
                let reconnect =
                    async { Session::new(self.lease.reconnect(&session.connection).await?).await };
                self.session
                    .replace(within(RECONNECT_DEADLINE, "reconnecting", reconnect).await?);
                reconnects("postgres").increment(1);
            }
            drop(session);
            if self.mode == Mode::Once && started.elapsed() > BATCH_PATIENCE {
                return Err(Fault {
                    kind: FaultKind::Setup,
                    ..fault
                });
            } else if started.elapsed() > PATIENCE {
                self.obstacle.replace(Some(fault));
            }
            pauses.wait().await;
        }
    }

    async fn next_due(&self, connection: &Connection, from: Bookmark) -> Result<Option<Duration>> {
        let next = leader::next_due(connection, &self.plan.slot, from).await?;
        self.bookmark.set(
            next.filter(|due| due.wait.is_zero())
                .map_or(Bookmark::START, |due| due.place),
        );
        Ok(next.map(|due| due.wait))
    }

    async fn work(&self, connection: &Connection, job: &mut Job) -> Result<Done> {
        let Self {
            plan,
            lease,
            bookmark,
            ..
        } = self;
        Ok(match job {
            Job::Save(save, annex) => {
                let ids = lease
                    .save(connection, plan, save, annex, || {
                        self.is_committing.set(true)
                    })
                    .await?;
                Done::Saved(std::mem::take(save), std::mem::take(annex), ids)
            }
            Job::Fetch(wanted) => Done::Fetched(
                leader::fetch(connection, &plan.slot, lease.epoch, wanted, bookmark.get()).await?,
                self.next_due(connection, bookmark.get()).await?,
            ),
            Job::Probe {
                has_acknowledged,
                awaited,
            } => {
                lease.check_for_hole(connection, plan).await?;
                let probe = async {
                    if *has_acknowledged {
                        slot::prompt_standbys(connection).await?;
                    }
                    let ids: Vec<LetterId> = awaited.iter().map(|(id, _)| *id).collect();
                    let missing = leader::missing(connection, &ids).await?;
                    Ok(Done::Probed {
                        slot_holder: slot::Slot::find(connection, &plan.slot)
                            .await?
                            .and_then(|slot| slot.active_pid),
                        next_due: self.next_due(connection, Bookmark::START).await?,
                        standbys: slot::standby_progress(connection)
                            .await?
                            .map(|progress| (progress.flushed, progress.replicated)),
                        deleted: awaited
                            .iter()
                            .filter(|(id, _)| missing.contains(id))
                            .copied()
                            .collect(),
                    })
                };
                connection.atomically(probe).await?
            }
            Job::Identify(shape) => {
                let (oid, columns) = (shape.oid, shape.columns.clone());
                let Some(Owner { table, is_certain }) = owner_of(connection, plan, shape).await?
                else {
                    return Ok(Done::Identified(oid, None));
                };
                // Postgres describes a table again before its first row after any change to the
                // publication. Checking here means that no row from after a hole is ever sent.
                lease.check_for_hole(connection, plan).await?;
                let source = match table.former_oids.contains(&oid) {
                    true => source_name(connection, table.name(), oid).await?,
                    false => table.relation.source.clone(),
                };
                Done::Identified(
                    oid,
                    Some((
                        Arc::new(Relation {
                            table: table.name().into(),
                            source,
                            columns,
                        }),
                        is_certain,
                    )),
                )
            }
            Job::ReadExisting(from) => Done::ReadExisting(
                existing::read(connection, &plan.slot, lease.checkpoint.start_lsn, *from).await?,
            ),
        })
    }
}

/// An error's code can't tell, because a trigger may raise any code.
async fn is_alive(connection: &Connection) -> bool {
    within(
        RECONNECT_DEADLINE,
        "answering a query",
        connection.run("SELECT"),
    )
    .await
    .is_ok()
}
