//! The servers, the backlog, and one measured and audited run.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::ensure;
use postrider_testkit::{
    Audit, Daemon, Expected, OUTBOX, Postgres, Proxy, QUEUE, RabbitMq, Result, Signal, Stack,
    free_port,
};

use crate::{ceilings, debezium, usage};

pub(crate) const STREAM: &str =
    "[rabbitmq]\nstream_url = '${STREAM_URL}'\n[[route]]\nstream = 'orders'";

/// Who moves the events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mover {
    /// `run --once`, serving metrics.
    Postrider,
    /// Any other command of it.
    Command(&'static [&'static str]),
    Debezium,
    DebeziumToNowhere,
    /// With the properties and headers that the relay sends, unless `bodies_only`.
    BarePublisher {
        connections: usize,
        bodies_only: bool,
    },
    BareReader,
}

/// One row of a report.
#[derive(Clone)]
pub(crate) struct Run {
    pub name: &'static str,
    pub mover: Mover,
    pub events: usize,
    pub per_transaction: usize,
    pub payload_bytes: usize,
    /// An SQL expression over the event's number `n`.
    pub key: &'static str,
    pub queue_type: &'static str,
    pub config: String,
    pub environment: &'static [(&'static str, &'static str)],
    pub emitted: bool,
    /// Whether the queue is bound, so that events arrive.
    pub routable: bool,
    /// SQL that each transaction also runs.
    pub noise: &'static str,
    /// The round trip added to each server.
    pub delay: Duration,
    pub tls: bool,
    pub unix_socket: bool,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            name: "Postrider",
            mover: Mover::Postrider,
            events: 100_000,
            per_transaction: 1,
            payload_bytes: 250,
            // Scattered, so that a key is sometimes in flight twice.
            key: "abs(hashint4(n) % 10000)",
            queue_type: "quorum",
            config: String::new(),
            environment: &[],
            emitted: false,
            routable: true,
            noise: "",
            delay: Duration::ZERO,
            tls: false,
            unix_socket: false,
        }
    }
}

/// What was measured over some events.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    pub events: usize,
    pub seconds: f64,
    /// Of the mover, Postgres and the broker.
    pub cpu_seconds: [f64; 3],
    pub peak_mebibytes: f64,
}

impl Sample {
    /// Per event.
    pub(crate) fn cpu_micros(&self, process: usize) -> f64 {
        self.cpu_seconds[process] * 1e6 / self.events as f64
    }
}

pub(crate) struct Arena {
    pub stack: Stack,
    pub broker: RabbitMq,
    tls_port: u16,
    /// Where runs with an `environment` export their traces.
    collector: String,
}

/// Measures from its creation on.
pub(crate) struct Meter {
    pids: [i32; 3],
    cpu_seconds: [f64; 3],
    started: Instant,
}

impl Meter {
    pub(crate) fn read(&self, events: usize) -> Sample {
        let cpu_seconds =
            std::array::from_fn(|n| usage::cpu_seconds(self.pids[n]) - self.cpu_seconds[n]);
        let peak_mebibytes = usage::peak_mebibytes(self.pids[0]).unwrap_or_default();
        Sample {
            events,
            seconds: self.started.elapsed().as_secs_f64(),
            cpu_seconds,
            peak_mebibytes,
        }
    }
}

impl Arena {
    pub(crate) async fn start() -> Result<Self> {
        let (files, tls_port) = (postrider_testkit::Scratch::new()?, free_port());
        let mut openssl = Command::new(postrider_testkit::install::openssl()?);
        openssl.current_dir(files.path()).args(
            "req -x509 -nodes -newkey rsa:2048 -subj /CN=localhost -keyout server.key -out server.crt"
                .split(' '),
        );
        postrider_testkit::Finished::run(openssl, "").await?.ok()?;
        let folder = Box::leak(Box::new(files)).path();
        let tls = format!(
            "listeners.ssl.1 = 127.0.0.1:{tls_port}\nssl_options.certfile = {0}/server.crt\nssl_options.keyfile = {0}/server.key",
            folder.display()
        );
        let broker = RabbitMq::start(&tls).await?;
        let settings = "fsync = on\nshared_buffers = 512MB\nmax_wal_size = 16GB\ncheckpoint_timeout = 1h\nautovacuum = off";
        let stack = Stack::start(
            std::env::current_exe()?.with_file_name("postrider"),
            &broker,
            settings,
            &[],
        )
        .await?;
        for name in ["server.crt", "server.key"] {
            stack
                .postgres
                .write_private(&format!("data/{name}"), std::fs::read(folder.join(name))?)?;
        }
        stack.postgres.configure("ssl = on")?;
        stack
            .sql
            .run("SELECT pg_reload_conf(); CREATE TABLE noise (filler text)")
            .await?;
        Ok(Self {
            stack,
            broker,
            tls_port,
            collector: postrider_testkit::collector()?.0,
        })
    }

    pub(crate) fn meter(&self, pid: i32) -> Meter {
        let pids = [pid, self.stack.postgres.pid(), self.broker.pid()];
        Meter {
            pids,
            cpu_seconds: pids.map(usage::cpu_seconds),
            started: Instant::now(),
        }
    }

    /// An empty table, slot and queue.
    pub(crate) async fn prepare(&mut self, run: &Run) -> Result<()> {
        let stack = &mut self.stack;
        (stack.postgres_url, stack.amqp_url) = (
            stack.postgres.url() + "?sslmode=disable",
            RabbitMq::url_at(self.broker.port, &stack.vhost),
        );
        stack
            .sql
            .until("SELECT count(*) = 0 FROM pg_replication_slots WHERE active")
            .await?;
        stack.configure(&run.config)?;
        stack.cli(&["teardown", "--force"]).await?.ok()?;
        stack.sql.run(&format!("DROP TABLE outbox; TRUNCATE noise; {OUTBOX}; ALTER TABLE outbox ALTER payload TYPE json USING NULL")).await?;
        stack
            .amqp
            .channel()
            .await?
            .queue_delete(QUEUE.into(), Default::default())
            .await?;
        stack
            .amqp
            .declare_queue(QUEUE, &[("x-queue-type", run.queue_type)])
            .await?;
        stack
            .amqp
            .bind(
                QUEUE,
                "outbox",
                if run.routable { "order.*" } else { "other" },
            )
            .await?;
        stack.setup().await
    }

    /// Commits the backlog, and returns what must arrive.
    pub(crate) async fn load(&self, run: &Run) -> Result<Expected> {
        let Run {
            events,
            per_transaction,
            key,
            noise,
            ..
        } = run;
        let filler = format!("repeat(md5(n::text), {})", run.payload_bytes / 32 + 1);
        let payload = format!(
            r#"rpad(format('{{"n":%s,"total":%s,"note":"', n, n % 100) || {filler}, {}) || '"}}'"#,
            run.payload_bytes - 2
        );
        let rows =
            format!("FROM generate_series(head, least(head + {per_transaction} - 1, {events})) n");
        let write = match run.emitted {
            true => {
                format!(
                    "PERFORM postrider.emit('order', ({key})::text, 'Placed', {payload}, n::text) {rows}"
                )
            }
            false => format!(
                "INSERT INTO outbox (id, aggregate_id, payload) SELECT n, {key}, ({payload})::json {rows}"
            ),
        };
        let sql = &self.stack.sql;
        sql.run("SET synchronous_commit = off").await?;
        sql.run(&format!("DO $$ BEGIN FOR head IN 1..{events} BY {per_transaction} LOOP {write}; {noise} COMMIT; END LOOP; END $$")).await?;
        sql.run("RESET synchronous_commit; SELECT txid_current()")
            .await?;
        // Or the disk would be busy with the backlog's pages during the run.
        sql.run("CHECKPOINT").await?;
        Expected::from_query(
            sql,
            &format!(
                "SELECT n::text, ({key})::text, {payload} FROM generate_series(1, {events}) n"
            ),
        )
        .await
    }

    pub(crate) async fn measure(&mut self, run: &Run) -> Result<Sample> {
        self.prepare(run).await?;
        if let Mover::BarePublisher {
            connections,
            bodies_only,
        } = run.mover
        {
            return ceilings::publish(self, run, connections, bodies_only).await;
        }
        let expected = self.load(run).await?;
        let stack = &mut self.stack;
        let proxies = [stack.postgres.port, self.broker.port]
            .map(|port| Proxy::with_delay(port, run.delay / 2));
        if let (false, [Ok(database), Ok(broker)]) = (run.delay.is_zero(), &proxies) {
            (stack.postgres_url, stack.amqp_url) = (
                Postgres::url_at(database.port) + "?sslmode=disable",
                RabbitMq::url_at(broker.port, &stack.vhost),
            );
        } else if run.unix_socket {
            stack.postgres_url = format!(
                "{}?host={}",
                stack.postgres.url(),
                stack.postgres.folder().display()
            );
        } else if run.tls {
            stack.postgres_url = stack.postgres.url() + "?sslmode=require";
            stack.amqp_url = RabbitMq::url_at(self.tls_port, &stack.vhost)
                .replace("amqp:", "amqps:")
                + "?verify=verify_none";
        }
        let sample = match run.mover {
            Mover::Postrider => {
                self.time(
                    run,
                    &[
                        "run",
                        "--once",
                        "--listen",
                        &format!("127.0.0.1:{}", free_port()),
                    ],
                )
                .await?
            }
            Mover::Command(arguments) => self.time(run, arguments).await?,
            Mover::Debezium => debezium::drain(self, run, true).await?,
            Mover::DebeziumToNowhere => return debezium::drain(self, run, false).await,
            Mover::BareReader | Mover::BarePublisher { .. } => {
                return ceilings::read(self, run).await;
            }
        };
        self.audit(run, expected).await.map(|()| sample)
    }

    /// Times a whole command, from its start to its exit.
    pub(crate) async fn time(&self, run: &Run, arguments: &[&str]) -> Result<Sample> {
        let mut command = self.stack.command(arguments);
        let mut process = Daemon::start(
            command.envs(run.environment.iter().copied()).envs(
                run.environment
                    .first()
                    .map(|_| ("OTEL_EXPORTER_OTLP_ENDPOINT", &self.collector)),
            ),
            self.stack.files.write("log", "")?,
            Signal::SIGKILL,
        )?;
        let (pid, mut peak_mebibytes) = (process.pid().as_raw(), 0.0);
        let meter = self.meter(pid);
        while let Some(peak) = usage::peak_mebibytes(pid) {
            peak_mebibytes = peak;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let sample = Sample {
            peak_mebibytes,
            ..meter.read(run.events)
        };
        ensure!(process.wait(10).await?.success(), "{}", process.log());
        Ok(sample)
    }

    pub(crate) async fn audit(&self, run: &Run, mut expected: Expected) -> Result<()> {
        let Stack { amqp, sql, .. } = &self.stack;
        if !run.routable {
            let letters = sql
                .number("SELECT count(*) FROM postrider.dead_letters")
                .await?;
            ensure!(
                letters == run.events as i64,
                "{}: {letters} dead letters",
                run.name
            );
            return Ok(());
        }
        let see = |message: postrider_testkit::Received| match run.mover {
            Mover::Debezium => expected.see(
                &message.header("id").unwrap_or_default(),
                debezium::payload(&message.body).as_bytes(),
            ),
            _ => expected.see(message.id(), &message.body),
        };
        if run.queue_type == "stream" {
            amqp.read_stream_into(QUEUE, see).await?
        } else {
            amqp.drain_into(QUEUE, see).await?
        }
        let audit = expected.audit(&[]);
        ensure!(audit == Audit::default(), "{}: {audit:?}", run.name);
        Ok(())
    }
}
