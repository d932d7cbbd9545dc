//! One schedule: random steps and faults, and then a calm in which everything must drain.

use std::{collections::BTreeMap, ops::ControlFlow, time::Duration};

use postrider_engine::{End, Goal, IdSearch, Limits, Time};
use postrider_event::{BrokerId, FaultKind, Lsn, Position, StreamAhead};

use crate::{
    broker::Condition,
    leader::{Launch, Leader, Step},
    operator,
    postgres::Standby,
    routes::{Brokers, Config, Target, all_sinks},
    starvation::first_starved,
    wal::Item,
    world::{Tracing, World},
};

/// Far more rounds than any calm needs.
const CALM_ROUNDS: usize = 20_000;
/// It allows for the longest pause before a line of the spool is sorted anew.
const STARVATION_LIMIT: Duration = Duration::from_secs(600);

/// How many events commit just before a broker goes down for long, and as many again after it.
const FURTHER_EVENTS: usize = 10;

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

    /// Takes one of two brokers down in mid-work, and then commits further events, which the other must get.
    /// It is slow, so only some schedules do it.
    fn lose_one_broker_for_long(&mut self) {
        let has_spool = self.launch.limits.max_spool_bytes == u64::MAX;
        if self.brokers == Brokers::One || !has_spool || !self.world.one_in(4) {
            return;
        }
        self.troubles.clear();
        self.commit_further_events();
        for _ in 0..self.world.random.usize(..200) {
            self.take_any_step();
        }
        let lost = all_sinks()[self.world.random.usize(..4)].broker;
        self.world.trace(format_args!("broker: {lost:?} goes down"));
        self.world.broker.down = all_sinks().to_vec();
        self.world.broker.down.retain(|sink| sink.broker == lost);
        if let Some(leader) = &mut self.leader {
            for sink in self.world.broker.down.clone() {
                leader.lose_broker(sink, &mut self.world);
            }
        }
        self.commit_further_events();
    }

    fn commit_further_events(&mut self) {
        self.world.wal.most_events = self.world.wal.events.len() + FURTHER_EVENTS;
        while self.world.wal.events.len() < self.world.wal.most_events {
            self.commit();
        }
    }

    /// Leaves full queues, dead letters and sinks that are down as they are, and ends all other faults.
    fn check_nobody_starves(&mut self) {
        self.troubles.clear();
        self.former_leader = None;
        self.world.save_fault = None;
        if self.launch.limits.max_spool_bytes < u64::MAX {
            return;
        }
        self.world
            .trace(format_args!("only stuck destinations are left"));
        // A drain would wait for those destinations, and read no further.
        if let Some(leader) = &mut self.leader
            && leader.launch.goal != Goal::Forever
        {
            leader.stop(&mut self.world);
        }
        let began = self.world.now;
        let mut next_look = began;
        loop {
            let deadline = self.settle_down();
            self.let_standby_catch_up();
            if self.world.now >= next_look {
                let Some(complaint) = self.find_starvation() else {
                    return;
                };
                let waited = self.world.now - began;
                assert!(
                    waited < STARVATION_LIMIT + self.world.cleanup_takes * 200,
                    "P8: {complaint}"
                );
                // Looking costs far more than a step.
                next_look = self.world.now + waited / 2;
            }
            self.world.now = deadline;
        }
    }

    fn find_starvation(&self) -> Option<String> {
        let Launch {
            config, bindings, ..
        } = self.launch;
        let World { wal, postgres, .. } = &self.world;
        if !wal.items.is_empty() && postgres.acknowledged < wal.end {
            return Some(format!("the slot is held at {}", postgres.acknowledged));
        }
        // A relay that has no room for another dead letter is blocked, and says so.
        if postgres.holds().count() >= self.launch.limits.max_held * 2 {
            return None;
        }
        let (event, target) = first_starved(&self.world, config, &config.grouped(bindings))?;
        Some(format!("event {event} never gets to {target:?}"))
    }

    /// Takes steps until nothing more happens at this time. Returns when the leader next has something to do.
    fn settle_down(&mut self) -> Time {
        for _ in 0..CALM_ROUNDS {
            let mut has_news = false;
            for step in self.steps.clone() {
                has_news |= self.step_leader(step);
            }
            if let Some(leader) = self.leader.as_ref().filter(|_| !has_news) {
                let deadline = leader.next_deadline();
                assert!(deadline > self.world.now, "P7: the leader would spin");
                return deadline;
            }
        }
        panic!("P7: the leader never comes to rest");
    }

    /// Ends every fault. A leader that is still sound goes on, so that a stall is not cured by a restart.
    fn calm_down(&mut self) {
        self.world.trace(format_args!("calm"));
        self.world.broker.down.clear();
        for condition in self.world.broker.conditions.values_mut() {
            *condition = Condition::Healthy;
        }
    }

    /// Time moves only to the deadlines that the engine asks for.
    fn drain(&mut self) {
        for _ in 0..CALM_ROUNDS {
            let deadline = self.settle_down();
            if self.is_drained() {
                return self.check_rows_are_marked();
            }
            operator::clear_up(&mut self.world);
            self.let_standby_catch_up();
            self.world.now = self.world.now.max(deadline);
        }
        let postgres = &self.world.postgres;
        panic!(
            "P7: it does not drain. The slot is at {}, and the letters {:?} are left",
            postgres.acknowledged,
            postgres.rows.keys()
        );
    }

    fn is_drained(&self) -> bool {
        let World { postgres, wal, .. } = &self.world;
        postgres.rows.is_empty()
            && postgres.spool.is_empty()
            && postgres.scheduled.is_empty()
            && (wal.items.is_empty() || postgres.acknowledged == wal.end)
    }

    fn check_rows_are_marked(&self) {
        let World {
            postgres,
            wal,
            audit,
            ..
        } = &self.world;
        postgres.check_nothing_is_lost(wal, audit);
        for event in 0..wal.events.len() {
            let is_given_up = |target| audit.is_given_up(event, target);
            assert!(
                postgres.marked.contains(&event) || Target::ALL.into_iter().any(is_given_up),
                "cleanup: event {event} was delivered, and its row is never marked"
            );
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
