//! In every kind of trouble, all ways of asking give the same state and name the cause.

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use postrider_testkit::{
    Finished, Proxy, QUEUE, RabbitMq, Relay, Result, Stack, eventually, http_get, install,
};
use serde_json::{Value, json};

use crate::BINARY;

/// Each row has a Postgres of its own.
const ROWS_AT_ONCE: usize = 6;

const BLOCKED: &[&str] = &["PostriderBlocked"];
const HALTED: &[&str] = &["PostriderHalted", "PostriderNoLeader"];
const DELETE: &str = "[[outbox]]\nafter_publish = 'delete'";

/// How the trouble is brought about, once the relay streams.
#[derive(Clone, Copy)]
enum Trouble {
    BrokerOutage,
    StreamOutage,
    BrokerAlarm,
    FullQueue,
    ChangedPassword,
    RevokedPermission,
    Sql(&'static [&'static str]),
    /// Another session runs this, and stays open.
    OpenTransaction(&'static str),
}

struct Row {
    config: &'static str,
    /// Runs before the relay's first start.
    prepare: &'static str,
    trouble: Trouble,
    state: &'static str,
    /// A part of the reason.
    cause: &'static str,
    /// The queue that the first problem names.
    queue: Option<&'static str>,
    /// The exit code of `check`.
    code: i32,
    /// All that fire after six minutes of this.
    alerts: &'static [&'static str],
    oldest_postgres: i64,
}

const fn blocked(trouble: Trouble, cause: &'static str) -> Row {
    Row {
        config: "",
        prepare: "",
        trouble,
        state: "blocked",
        cause,
        queue: None,
        code: 1,
        alerts: BLOCKED,
        oldest_postgres: 14,
    }
}

const fn halted(sql: &'static [&'static str], cause: &'static str) -> Row {
    Row {
        state: "halted",
        code: 78,
        alerts: HALTED,
        ..blocked(Trouble::Sql(sql), cause)
    }
}

const fn standby(sql: &'static [&'static str], cause: &'static str) -> Row {
    Row {
        code: 78,
        oldest_postgres: 17,
        ..blocked(Trouble::Sql(sql), cause)
    }
}

const ROWS: &[Row] = &[
    Row {
        state: "reconnecting",
        alerts: &["PostriderNoLeader", "PostriderReconnecting"],
        ..blocked(Trouble::BrokerOutage, "RabbitMQ")
    },
    Row {
        config: "[rabbitmq]\nmanagement_url = '${MANAGEMENT_URL}'",
        queue: Some(QUEUE),
        alerts: &["PostriderBlocked", "PostriderQueueNearlyFull"],
        ..blocked(Trouble::FullQueue, "a queue is full")
    },
    Row {
        code: 78,
        ..blocked(Trouble::ChangedPassword, "refused the login")
    },
    Row {
        code: 78,
        ..blocked(Trouble::RevokedPermission, "ACCESS_REFUSED")
    },
    Row {
        config: "[relay]\nmax_spool_bytes = 10000\nwindow_events = 200",
        alerts: &["PostriderBlocked", "PostriderSpoolNearlyFull"],
        ..blocked(Trouble::FullQueue, "max_spool_bytes")
    },
    Row {
        config: "[relay]\nmax_held = 10\nmax_spool_bytes = 0",
        alerts: &["PostriderBlocked", "PostriderDeadLetters"],
        ..blocked(
            Trouble::Sql(&["INSERT INTO outbox (aggregate_id, headers) VALUES ('0', '[1]');
                INSERT INTO outbox (aggregate_id) SELECT '0' FROM generate_series(1, 300)"]),
            "max_held",
        )
    },
    Row {
        config: DELETE,
        ..blocked(
            Trouble::Sql(&[
                "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
                    BEGIN RAISE EXCEPTION 'append-only: %', OLD USING ERRCODE = '23000'; END $$;
                CREATE TRIGGER refuse AFTER DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION refuse()",
                "INSERT INTO outbox (payload) VALUES ('s3cret')",
            ]),
            "SQLSTATE 23000",
        )
    },
    Row {
        state: "reconnecting",
        alerts: &["PostriderNoLeader", "PostriderReconnecting"],
        ..blocked(Trouble::StreamOutage, "stream")
    },
    blocked(Trouble::BrokerAlarm, "low on"),
    blocked(
        Trouble::OpenTransaction("BEGIN; SELECT FROM postrider.checkpoints FOR UPDATE"),
        "holds locks",
    ),
    standby(
        &[
            "ALTER SYSTEM SET synchronized_standby_slots = 'gone'",
            "SELECT pg_reload_conf()",
        ],
        "\"gone\" in synchronized_standby_slots does not exist",
    ),
    standby(
        &[
            "SELECT pg_create_physical_replication_slot('idle', true)",
            "ALTER SYSTEM SET synchronized_standby_slots = 'idle'",
            "SELECT pg_reload_conf()",
        ],
        "\"idle\" in synchronized_standby_slots has no standby",
    ),
    Row {
        alerts: &["PostriderHalted", "PostriderNoLeader", "PostriderWalHeadroomLow"],
        ..halted(&[postrider_testkit::LOSE_SLOT], "may be missing")
    },
    blocked(
        Trouble::Sql(&[
            "ALTER SYSTEM SET synchronous_standby_names = 'gone'",
            "SELECT pg_reload_conf()",
            "SET synchronous_commit = local",
            "INSERT INTO outbox DEFAULT VALUES",
        ]),
        "Postgres is slow",
    ),
    halted(
        &["ALTER PUBLICATION postrider DROP TABLE outbox"],
        "may be missing",
    ),
    halted(
        &["ALTER TABLE outbox DROP aggregate_id; INSERT INTO outbox DEFAULT VALUES"],
        "which was the event's key",
    ),
    halted(&["CREATE TABLE heir () INHERITS (outbox)"], "inherit"),
    // Only reading the slot shows this one.
    Row {
        prepare: "CREATE PUBLICATION postrider FOR TABLE outbox
            WHERE (pg_size_bytes(payload) > 0) WITH (publish = 'insert')",
        oldest_postgres: 15,
        ..halted(
            &["INSERT INTO outbox (payload) VALUES ('s3cret')"],
            "SQLSTATE 22023",
        )
    },
    // The relay's own session goes on speaking, though no new one is let in.
    halted(
        &[
            "ALTER ROLE relay PASSWORD 'changed'",
            "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots",
        ],
        "password",
    ),
];

#[tokio::test]
async fn status_check_the_page_the_metrics_and_the_alerts_agree_in_every_trouble() {
    let outcomes = stream::iter(ROWS)
        .map(async |row| row.run().await.with_context(|| row.cause))
        .buffer_unordered(ROWS_AT_ONCE);
    let outcomes: Vec<Result<()>> = outcomes.collect().await;
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

impl Row {
    async fn run(&self) -> Result<()> {
        // An alarm would stop every other test on the shared broker.
        let own_broker = match self.trouble {
            Trouble::BrokerAlarm => Some(RabbitMq::start("").await?),
            _ => None,
        };
        let broker = match &own_broker {
            Some(broker) => broker,
            None => RabbitMq::shared().await?,
        };
        let mut stack = Stack::start(BINARY, broker, "", &[]).await?;
        if stack.sql.version().await? < self.oldest_postgres {
            return Ok(());
        }
        let proxy = Proxy::to(broker.port)?;
        let url = broker.add_user(&stack.vhost, [".*"; 3])?;
        stack.amqp_url = match self.trouble {
            Trouble::FullQueue => url,
            _ => url.replace(&format!(":{}/", broker.port), &format!(":{}/", proxy.port)),
        };
        stack.configure(self.config)?;
        let stream_proxy = Proxy::to(broker.stream_port)?;
        if let Trouble::StreamOutage = self.trouble {
            let url = RabbitMq::url_at(stream_proxy.port, &stack.vhost);
            let url = url.replace("amqp://", "rabbitmq-stream://");
            stack.configure(&format!(
                "[rabbitmq]\nstream_url = '{url}'\n[[route]]\nstream = 'all'"
            ))?;
        }
        stack.sql.run(self.prepare).await?;
        let relay = start_relay(&stack).await?;

        let other_session = stack.postgres.connect().await?;
        match self.trouble {
            Trouble::BrokerOutage => proxy.set_down(true),
            Trouble::StreamOutage => stream_proxy.set_down(true),
            Trouble::BrokerAlarm => {
                broker.set_alarm(true)?;
                stack.insert(1, 1).await?;
            }
            Trouble::FullQueue => {
                broker.limit_queue(&stack.vhost, QUEUE, Some(5))?;
                stack.insert(3000, 100).await?;
            }
            Trouble::ChangedPassword => {
                let account = json!({"password": "changed", "tags": ""});
                broker.manage("PUT", &format!("users/user-of-{}", stack.vhost), &account)?;
                proxy.cut();
            }
            Trouble::RevokedPermission => {
                broker.add_user(&stack.vhost, [".*", "^$", ".*"])?;
                proxy.cut();
                stack.insert(1, 1).await?;
            }
            Trouble::Sql(statements) => {
                for sql in statements {
                    stack.sql.run(sql).await?;
                }
            }
            Trouble::OpenTransaction(sql) => {
                other_session.run(sql).await?;
                stack.insert(1, 1).await?;
            }
        }
        self.verify(&stack, &relay)
            .await
            .with_context(|| relay.log())
    }

    async fn verify(&self, stack: &Stack, relay: &Relay) -> Result<()> {
        let names_it = |answer: &Value| {
            let reason = answer["reason"].as_str().unwrap_or_default();
            answer["state"] == self.state
                && reason.contains(self.cause)
                && answer["problems"][0]["queue"].as_str() == self.queue
        };
        eventually("the page", async || Ok(names_it(&relay.status()?))).await?;
        eventually("the same answer from status", async || {
            let status = stack.cli(&["status", "--json"]).await?.json()?;
            let page = relay.status()?;
            for part in ["/state", "/reason", "/fix", "/problems/0/fix"] {
                ensure!(
                    status.pointer(part) == page.pointer(part),
                    "{status} {page}"
                );
            }
            Ok(names_it(&status) && status["relay_answers"] == true)
        })
        .await?;

        let phrases = [self.state, self.cause, self.queue.unwrap_or_default()];
        stack.cli(&["status"]).await?.expect(0, &phrases)?;
        stack.cli(&["check"]).await?.expect(self.code, &phrases)?;
        let stored =
            "SELECT encode(reason || coalesce(fix, ''), 'escape') FROM postrider.relay_states";
        ensure!(!stack.sql.text(stored).await?.contains("s3cret"));

        let series = format!("postrider_state{{state=\"{}\"}}", self.state);
        ensure!(relay.metric(&series)? == 1.0);
        eventually("the alerts", async || {
            require_alerts(stack, relay, self.alerts).await?;
            Ok(true)
        })
        .await
    }
}

/// The relay has a role of its own, so that commands can log in when it can't.
async fn start_relay(stack: &Stack) -> Result<Relay> {
    let role = "CREATE ROLE relay SUPERUSER LOGIN PASSWORD 'pg-s3cret'";
    stack.sql.run(role).await?;
    let url = stack.postgres_url.replace("//postgres", "//relay");
    let relay = Relay::spawn(stack.command(&["run", "--postgres", &url]))?;
    relay.reaches("streaming").await?;
    Ok(relay)
}

/// Fails unless just these alerts would fire if the metrics stayed as they are.
async fn require_alerts(stack: &Stack, relay: &Relay, alerts: &[&str]) -> Result<()> {
    let metrics = http_get(relay.port, "/metrics")?.1 + "\nup 1";
    let samples = metrics.lines().filter(|line| !line.starts_with('#'));
    let input = samples.filter_map(|line| {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
        Some(json!({
            "series": format!("{name}{{job=\"postrider\",instance=\"a\",{labels}"),
            "values": ([value; 7].join(" ")),
        }))
    });
    let firing = alerts.iter().map(|name| {
        let labels = format!("{{alertname=\"{name}\"}}");
        json!({ "labels": labels, "value": 1 })
    });
    // Whether events are late depends on how long this test has taken.
    let query = "count by (alertname) \
        (ALERTS{alertstate=\"firing\", alertname!=\"PostriderEventsLate\"})";
    let test = json!({
        "rule_files": [install::repository().join("deploy/prometheus/alerts.yml")],
        "tests": [{
            "interval": "1m",
            "input_series": input.collect::<Vec<_>>(),
            "promql_expr_test": [
                { "expr": query, "eval_time": "6m", "exp_samples": firing.collect::<Vec<_>>() }
            ],
        }],
    });
    let file = stack.files.write("alerts.test.yml", test.to_string())?;
    let mut promtool =
        std::process::Command::new(install::prometheus()?.with_file_name("promtool"));
    promtool.args(["test", "rules"]).arg(file);
    Finished::run(promtool, "").await?.expect(0, &["SUCCESS"])
}
