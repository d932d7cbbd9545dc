//! One schedule: random steps and faults, and then a calm in which everything must drain.

mod calm;

use std::{collections::BTreeMap, ops::ControlFlow, time::Duration};

use postrider_engine::{End, Goal, IdSearch, Limits};
use postrider_event::{BrokerId, FaultKind, Lsn, Position, StreamAhead};

use crate::{
    broker::Condition,
    leader::{Launch, Leader, Step},
    operator,
    postgres::Standby,
    routes::{Brokers, Config, Target, all_sinks},
    wal::Item,
    world::{Tracing, World},
};

/// Runs the schedule of this seed, and panics if it breaks a promise.
pub fn run_schedule(seed: u64, tracing: Tracing) {
    let mut schedule = Schedule::new(World::new(seed, tracing));
    for _ in 0..schedule.world.random.usize(300..4000) {
        schedule.take_any_step();
    }
    schedule.lose_one_broker_for_long();
    schedule.check_nobody_starves();
    schedule.calm_down();
    schedule.drain();
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Stop,
    Crash,
    /// Another relay takes over from one that goes on without knowing.
    SecondLeader,
    ChangedRoutes,
    /// Routes come apart or together.
    ChangedBindings,
    LostBrokerConnection,
    BrokerOutage,
    ExchangeCondition,
    LostDatabaseConnection,
    FailingSaves,
    Hole,
    UndecodableTransaction,
    /// Several seconds pass at once.
    Freeze,
}

struct Schedule {
    world: World,
    /// What the next term begins with.
    launch: Launch,
    /// The kinds that this schedule has. With few, a repeat that has no cause is not hidden by one that has.
    troubles: Vec<Trouble>,
    /// The one that holds the slot.
    leader: Option<Leader>,
    /// One that has lost the slot without knowing.
    former_leader: Option<Leader>,
    /// The config of the last term.
    last_config: &'static Config,
    /// Those that a leader with that config can take.
    steps: Vec<Step>,
    brokers: Brokers,
    /// The publishing ids that the last terms found in the slot.
    recognised_ids: BTreeMap<BrokerId, u64>,
}

impl Schedule {
    fn new(mut world: World) -> Self {
        let random = &mut world.random;
        let limits = Limits {
            window_events: random.usize(1..40),
            window_bytes: random.usize(100..16_000),
            max_attempts: random.u32(1..4),
            max_held: random.usize(1..60),
            max_spool_bytes: [0, 4000, u64::MAX, u64::MAX][random.usize(..4)],
            retry_delay: Duration::from_millis(50),
        };
        let brokers = [Brokers::One, Brokers::UpToTwo][random.usize(..2)];
        let config = Config::any(brokers, random);
        let bindings = random.u64(..);
        let can_read_broker = random.bool();
        let mut troubles = vec![
            Trouble::Stop,
            Trouble::Crash,
            Trouble::SecondLeader,
            Trouble::ChangedRoutes,
            Trouble::ChangedBindings,
            Trouble::LostBrokerConnection,
            Trouble::BrokerOutage,
            Trouble::ExchangeCondition,
            Trouble::ExchangeCondition,
            Trouble::ExchangeCondition,
            Trouble::LostDatabaseConnection,
            Trouble::FailingSaves,
            Trouble::Hole,
            Trouble::UndecodableTransaction,
            Trouble::Freeze,
        ];
        troubles.retain(|_| random.bool());
        if world.one_in(4) {
            world.postgres.standby = Some(Standby::default());
        }
        if world.one_in(10) {
            world.postgres.wal_headroom = Some(0);
        }
        if world.one_in(20) {
            world.cleanup_takes = Duration::from_secs(40);
        }
        world.trace(format_args!("{limits:?}, {troubles:?}"));
        Self {
            world,
            launch: Launch {
                limits,
                config,
                goal: Goal::Forever,
                bindings,
                can_read_broker,
            },
            troubles,
            leader: None,
            former_leader: None,
            last_config: config,
            steps: Step::all(&config.sinks),
            brokers,
            recognised_ids: BTreeMap::new(),
        }
    }

    fn take_any_step(&mut self) {
        let world = &mut self.world;
        match world.random.u32(..400) {
            0..6 => self.commit(),
            6..14 => operator::act(world),
            14..34 => world.now += Duration::from_millis(world.random.u64(..120)),
            34..38 => self.let_standby_catch_up(),
            38..44 => {
                if let Some(&trouble) = world.random.choice(&self.troubles) {
                    self.cause(trouble);
                }
            }
            _ => {
                let step = self.steps[world.random.usize(..self.steps.len())];
                if self.former_leader.is_some() && world.one_in(3) {
                    self.step_former_leader(step);
                } else {
                    self.step_leader(step);
                }
            }
        }
    }

    fn commit(&mut self) {
        let world = &mut self.world;
        let first = world.wal.events.len();
        world.wal.commit(&mut world.random);
        for (event, number) in world.wal.events[first..].iter().zip(first..) {
            world.trace(format_args!(
                "application: event {number} at {:?} has key {:?}, {:?}, flaw {:?} and deliver_at {:?}",
                event.record.position, event.key, event.targets, event.flaw, event.deliver_at
            ));
        }
    }

    fn let_standby_catch_up(&mut self) {
        let postgres = &mut self.world.postgres;
        if let Some(standby) = &mut postgres.standby {
            standby.saves = postgres.watermarks.len();
        }
    }

    fn cause(&mut self, trouble: Trouble) {
        let world = &mut self.world;
        let Some(leader) = &mut self.leader else {
            return;
        };
        world.trace(format_args!("trouble: {trouble:?}"));
        match trouble {
            Trouble::Stop => leader.stop(world),
            Trouble::Crash => {
                self.depose();
            }
            Trouble::SecondLeader => {
                leader.last_item = Some(world.wal.items.len());
                self.former_leader = self.depose();
                self.begin_term();
            }
            Trouble::ChangedRoutes => {
                self.launch.config = Config::any(self.brokers, &mut world.random);
                leader.stop(world);
            }
            Trouble::ChangedBindings => {
                world.audit.has_new_groups = true;
                self.launch.bindings = world.random.u64(..);
                leader.reconfigure(world);
            }
            Trouble::LostBrokerConnection => {
                let sinks = &leader.launch.config.sinks;
                leader.lose_broker(sinks[world.random.usize(..sinks.len())], world);
            }
            Trouble::BrokerOutage => {
                world.broker.down = all_sinks().to_vec();
                world.broker.down.retain(|_| world.random.u8(..3) == 0);
                // The connections of a broker that stays up are lost only now and then.
                for sink in all_sinks() {
                    if world.broker.down.contains(&sink) || world.one_in(2) {
                        leader.lose_broker(sink, world);
                    }
                }
            }
            Trouble::ExchangeCondition => change_an_exchange(world),
            Trouble::LostDatabaseConnection => leader.lose_database(world),
            Trouble::FailingSaves => {
                let kinds = [
                    FaultKind::DiskFull,
                    FaultKind::Privilege,
                    FaultKind::Unknown,
                ];
                world.save_fault = world.random.choice(kinds).filter(|_| world.one_in(2));
            }
            Trouble::Hole => world.postgres.has_hole |= world.one_in(4),
            Trouble::UndecodableTransaction if world.one_in(4) => world.wal.commit_undecodable(),
            Trouble::UndecodableTransaction => {}
            Trouble::Freeze => world.now += Duration::from_secs(world.random.u64(..12)),
        }
    }

    /// Takes the slot from the leader, which gets no last save.
    fn depose(&mut self) -> Option<Leader> {
        let leader = self.leader.take()?;
        leader.allow_unsaved_repeats(&mut self.world);
        self.recognised_ids.clear();
        self.world.postgres.is_slot_active = false;
        Some(leader)
    }

    fn begin_term(&mut self) {
        let world = &mut self.world;
        if world.postgres.has_hole {
            world.trace(format_args!("operator: accepts the gap"));
            world.postgres.has_hole = false;
            world.postgres.gap_until = world.wal.end;
            world.postgres.incarnation += 1;
            self.recognised_ids.clear();
            allow_repeats_of_unsettled(&[Target::Log, Target::Archive], world);
        }
        if self.launch.config.number != self.last_config.number {
            // An edited route sends again what it had settled, and a stream's producer gets a new name.
            allow_repeats_of_unsettled(&Target::ALL, world);
            allow_repeats_of_partly_replayed(world);
            world.audit.has_new_routes = true;
            self.recognised_ids.clear();
            self.last_config = self.launch.config;
            self.steps = Step::all(&self.last_config.sinks);
        }
        let is_once = !self.troubles.is_empty() && world.one_in(8);
        let launch = Launch {
            goal: if is_once {
                Goal::Until(world.wal.end)
            } else {
                Goal::Forever
            },
            ..self.launch
        };
        self.leader = Some(Leader::take_over(launch, &self.recognised_ids, world));
    }

    /// Returns whether anything happened.
    fn step_leader(&mut self, step: Step) -> bool {
        let Some(leader) = &mut self.leader else {
            self.begin_term();
            return true;
        };
        let has_news = leader.step(step, &mut self.world);
        let Some(leader) = self.leader.take_if(|leader| leader.end.is_some()) else {
            return has_news;
        };
        self.conclude(leader);
        true
    }

    fn step_former_leader(&mut self, step: Step) {
        if let Some(leader) = &mut self.former_leader {
            leader.step(step, &mut self.world);
        }
        self.former_leader.take_if(|leader| leader.end.is_some());
    }

    /// Does what the relay does after a term, and checks that the term had a reason to end.
    fn conclude(&mut self, leader: Leader) {
        let world = &mut self.world;
        let end = leader.end.clone().expect("the term has ended");
        world.trace(format_args!("leader {}: ends with {end:?}", leader.epoch));
        world.postgres.is_slot_active = false;
        let watermark = world.postgres.progress.watermark;
        if !matches!(end, End::StreamAhead(..)) {
            self.recognised_ids.clear();
        }
        match (end, leader.launch.goal) {
            (End::Finished, _) if leader.is_stopping => {}
            (End::Reconfigure, _) => {}
            (End::Finished, Goal::Until(lsn)) => {
                assert!(watermark.lsn >= lsn, "P1: a drain has ended early");
                let is_held = world.postgres.holds().next().is_some();
                assert!(
                    is_held || world.has_deleted_letters || world.postgres.spool.is_empty(),
                    "P1: a drain has left the spool"
                );
            }
            (End::StoppedUnsaved, _) if leader.is_stopping => leader.allow_unsaved_repeats(world),
            // A drain gives up on a save in the end, since someone waits for it.
            (End::Failed(_), goal) if leader.is_doomed || goal != Goal::Forever => {
                leader.allow_unsaved_repeats(world);
            }
            (End::Hole(_), _) => world.postgres.has_hole = true,
            (End::Reopen(lsn), _) => world.postgres.acknowledge(lsn),
            (End::Skip(lsn), _) => skip_to(lsn, world),
            // The spooled message with that id has gone to another broker, and its route has come back since.
            // The relay can't tell that from a restored disk, and gives its producers new names.
            (End::StreamAhead(broker, StreamAhead::At(id)), _)
                if world.audit.has_new_routes && !has_event_numbered(broker, id, world) =>
            {
                world.postgres.incarnation += 1;
                self.recognised_ids.clear();
                allow_repeats_of_unsettled(&[Target::Log, Target::Archive], world);
            }
            (End::StreamAhead(broker, StreamAhead::At(id)), _) => {
                assert!(
                    has_event_numbered(broker, id, world),
                    "P3: a stream's id {id} is not recognised"
                );
                self.recognised_ids.insert(broker, id);
            }
            (end, _) => panic!("P3: the term ends with {end:?}, which it should have outlasted"),
        }
    }
}

fn change_an_exchange(world: &mut World) {
    let targets = [
        Target::Orders,
        Target::Ledger,
        Target::Clicks,
        Target::Optional,
    ];
    let conditions = [
        Condition::Healthy,
        Condition::Healthy,
        Condition::Healthy,
        Condition::NearlyFull,
        Condition::Full,
        Condition::Unbound,
        Condition::Deleted,
    ];
    let target = targets[world.random.usize(..targets.len())];
    let condition = conditions[world.random.usize(..conditions.len())];
    world.trace(format_args!("broker: {target:?} is {condition:?}"));
    if condition != Condition::Healthy || world.broker.conditions.contains_key(&target) {
        world.broker.conditions.insert(target, condition);
        world
            .broker
            .changed_after
            .insert(target, world.wal.events.len());
    }
}

fn allow_repeats_of_unsettled(targets: &[Target], world: &mut World) {
    for (number, event) in world.wal.events.iter().enumerate() {
        let is_spooled = world.postgres.spool.events().any(|other| other == number);
        let is_stored = is_spooled || world.postgres.scheduled.has(number);
        if is_stored || !world.postgres.progress.is_settled(event.record.position) {
            for &target in targets {
                world.audit.allow_repeat(number, target);
            }
        }
    }
}

/// In doubt about an edited route, a letter goes again to the route that it failed on.
fn allow_repeats_of_partly_replayed(world: &mut World) {
    for row in world.postgres.rows.values() {
        for &target in &row.stands_for {
            if world.audit.is_done(row.event, target) {
                world.audit.allow_repeat(row.event, target);
            }
        }
    }
}

fn skip_to(lsn: Lsn, world: &mut World) {
    let postgres = &mut world.postgres;
    assert!(
        lsn <= postgres.gap_until,
        "P4: WAL is skipped that nobody has given up"
    );
    assert!(
        postgres.progress.watermark >= Position::at(lsn),
        "P1: WAL is skipped before its events are settled"
    );
    postgres.acknowledged = lsn;
}

/// The model database is never restored, so every id that a stream has must be found.
fn has_event_numbered(broker: BrokerId, id: u64, world: &World) -> bool {
    let postgres = &world.postgres;
    if id <= postgres.highest_known_id(broker)
        || postgres.spool.sequences().any(|other| other == id)
    {
        return true;
    }
    let Some(mut search) = IdSearch::start(&postgres.progress, id) else {
        return false;
    };
    let found = world
        .wal
        .items
        .iter()
        .try_for_each(|(_, item)| match *item {
            Item::Event(number) => search.see(world.wal.events[number].record.position, 0),
            Item::Foreign(position) => search.see(position, 0),
            Item::Boundary(_) | Item::Undecodable => ControlFlow::Continue(()),
        });
    found == ControlFlow::Break(true)
}
