//! The faults of the soak test, and the servers and relays that suffer them.

use std::{path::Path, time::Duration};

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;
use postrider_testkit::{LOSE_SLOT, Postgres, Proxy, QUEUE, RabbitMq, Relay, Signal, Stack};
use tokio::time::sleep;

const RECOVER_ALONE: &str = "[postgres]\non_hole = 'recover'\n";

/// What a reload chooses among.
const CONFIGS: [&str; 3] = [
    "",
    "[rabbitmq]\nmanagement_url = '${MANAGEMENT_URL}'",
    "[relay]\nwindow_events = 500\n[[route]]\nname = 'default'\nheaders = { edited = true }",
];

const ROLLED_BACK_BULK_JOB: &str = "BEGIN;
    SAVEPOINT s; INSERT INTO outbox (aggregate_id) VALUES ('never'); RELEASE s;
    INSERT INTO outbox (aggregate_id, payload) SELECT 'never', repeat('x', 1000) FROM generate_series(1, 80000);
    ROLLBACK";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(super) enum Fault {
    KillRelay,
    TerminateRelay,
    FreezeRelay,
    Reload,
    CutPostgres,
    CutBroker,
    SilencePostgres,
    SilenceBroker,
    CrashPostgres,
    RestartPostgres,
    LostSlot,
    FailingSaves,
    KillBroker,
    BrokerAlarm,
    LongBrokerOutage,
    /// The queue stays full during the next faults, until this one comes again or the test ends.
    FullQueue,
    HotKey,
    HugeTransaction,
    RolledBackBulkJob,
    SchemaChange,
}

pub(super) struct Rig {
    pub relays: Vec<Relay>,
    pub stack: Stack,
    pub broker: RabbitMq,
    database_proxy: Proxy,
    broker_proxy: Proxy,
    is_queue_full: bool,
}

impl Rig {
    pub(super) async fn start(binary: &Path) -> Result<Self> {
        let broker = RabbitMq::start("").await?;
        let mut stack = Stack::start(binary, &broker, "", &[("x-queue-type", "quorum")]).await?;
        let database_proxy = Proxy::to(stack.postgres.port)?;
        let broker_proxy = Proxy::to(broker.port)?;
        stack.postgres_url = Postgres::url_at(database_proxy.port);
        stack.amqp_url = RabbitMq::url_at(broker_proxy.port, &stack.vhost);
        stack.configure(RECOVER_ALONE)?;
        stack.setup().await?;
        Ok(Self {
            relays: vec![stack.spawn()?, stack.spawn()?],
            stack,
            broker,
            database_proxy,
            broker_proxy,
            is_queue_full: false,
        })
    }

    pub(super) async fn inject(&mut self, fault: Fault, random: &mut Rng) -> Result<()> {
        let outage = Duration::from_millis(random.u64(100..14_000));
        let is_leader = |relay: &Relay| relay.is("standby").is_ok_and(|standby| !standby);
        let leader = self.relays.iter().position(is_leader).unwrap_or(0);
        let stack = &mut self.stack;
        match fault {
            Fault::KillRelay => self.relays[leader] = stack.spawn()?,
            Fault::TerminateRelay => {
                let old_leader = std::mem::replace(&mut self.relays[leader], stack.spawn()?);
                old_leader.terminate().await?;
            }
            Fault::FreezeRelay => {
                self.relays[leader].signal(Signal::SIGSTOP)?;
                sleep(outage).await;
                self.relays[leader].signal(Signal::SIGCONT)?;
            }
            Fault::Reload => {
                let config = CONFIGS[random.usize(..CONFIGS.len())];
                stack.configure(&[RECOVER_ALONE, config].concat())?;
                for relay in &self.relays {
                    relay.signal(Signal::SIGHUP)?;
                }
            }
            Fault::CutPostgres => self.database_proxy.cut(),
            Fault::CutBroker => self.broker_proxy.cut(),
            Fault::SilencePostgres => {
                let which = if random.bool() { "replication" } else { "" };
                self.database_proxy.silence(which);
            }
            Fault::SilenceBroker => self.broker_proxy.silence(""),
            Fault::CrashPostgres => restart_postgres(stack, Signal::SIGQUIT).await?,
            Fault::RestartPostgres => restart_postgres(stack, Signal::SIGINT).await?,
            Fault::LostSlot => stack.sql.run(LOSE_SLOT).await?,
            Fault::FailingSaves => {
                let alter = "ALTER TABLE postrider.checkpoints";
                let refuse = format!("{alter} ADD CONSTRAINT never CHECK (false) NOT VALID");
                stack.sql.run(&refuse).await?;
                sleep(outage).await;
                let allow = format!("{alter} DROP CONSTRAINT never");
                stack.sql.run(&allow).await?;
            }
            Fault::KillBroker => {
                self.broker.kill();
                self.broker.resume().await?;
            }
            Fault::BrokerAlarm => {
                self.broker.set_alarm(true)?;
                sleep(outage).await;
                self.broker.set_alarm(false)?;
            }
            Fault::LongBrokerOutage => {
                self.broker_proxy.set_down(true);
                sleep(outage * 4).await;
                self.broker_proxy.set_down(false);
            }
            Fault::FullQueue if self.is_queue_full => self.lift_queue_limit()?,
            Fault::FullQueue => {
                self.broker.limit_queue(&stack.vhost, QUEUE, Some(0))?;
                self.is_queue_full = true;
            }
            Fault::HotKey => stack.insert(10_000, 1).await?,
            Fault::HugeTransaction => stack.insert(20_000, 1000).await?,
            Fault::RolledBackBulkJob => stack.sql.run(ROLLED_BACK_BULK_JOB).await?,
            Fault::SchemaChange => {
                let change = "ALTER TABLE outbox DROP IF EXISTS note; ALTER TABLE outbox ADD note text DEFAULT 'v2'";
                stack.sql.run(change).await?;
            }
        }
        Ok(())
    }

    pub(super) fn lift_queue_limit(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_queue_full) {
            self.broker.limit_queue(&self.stack.vhost, QUEUE, None)?;
        }
        Ok(())
    }
}

async fn restart_postgres(stack: &mut Stack, signal: Signal) -> Result<()> {
    stack.postgres.stop(signal, 30).await?;
    stack.postgres.resume().await?;
    stack.sql = stack.postgres.connect().await?;
    Ok(())
}
