//! Metrics, alerts, the dashboard, traces and logs.

use std::{collections::BTreeSet, net::TcpListener, process::Command, time::Duration};

use postrider_testkit::{
    Daemon, Finished, Prometheus, QUEUE, RabbitMq, Relay, Result, Signal, Writers, collector,
    eventually, free_port, http_get, install,
};
use serde_json::Value;

use crate::{CLEAN, stack};

async fn promtool(arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(install::prometheus()?.with_file_name("promtool"));
    command
        .args(arguments)
        .current_dir(install::repository().join("deploy/prometheus"));
    Finished::run(command, input).await?.ok()
}

/// A config with the management API and a queue that has a limit, since some series need those.
async fn with_limited_queue() -> Result<String> {
    Ok(format!(
        "[rabbitmq]\nmanagement_url = '{}'\n\
        [[queue]]\nname = 'billing'\narguments = {{ x-max-length = 1000000 }}\n\
        bindings = [{{ exchange = 'outbox', routing_key = '#' }}]\n",
        RabbitMq::shared().await?.management_url()
    ))
}

fn series(relay: &Relay) -> Result<BTreeSet<String>> {
    let text = http_get(relay.port, "/metrics")?.1;
    Ok(text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned()))
        .collect())
}

#[tokio::test]
async fn each_alert_fires_and_stays_quiet_as_its_test_says() -> Result<()> {
    assert!(
        promtool(&["test", "rules", "alerts.test.yml"], "")
            .await?
            .contains("SUCCESS")
    );
    Ok(())
}

#[tokio::test]
async fn a_real_prometheus_has_data_for_every_dashboard_query() -> Result<()> {
    let stack = stack().await?;
    stack.configure(&with_limited_queue().await?)?;
    let relay = stack.relay().await?;
    let prometheus = Prometheus::start(&install::prometheus()?, relay.port)?;
    let writers = Writers::start(&stack.postgres_url, 1, Duration::from_millis(20));
    let dashboard: Value = serde_json::from_str(&std::fs::read_to_string(
        install::repository().join("deploy/grafana/dashboard.json"),
    )?)?;
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let queries: Vec<_> = targets
        .map(|target| {
            target["expr"]
                .as_str()
                .unwrap()
                .replace("$instance", ".*")
                .replace("$__rate_interval", "1m")
        })
        .collect();
    assert!(queries.len() > 20);
    for query in queries {
        let path = format!(
            "/api/v1/query?query={}",
            percent_encoding::utf8_percent_encode(&query, percent_encoding::NON_ALPHANUMERIC)
        );
        eventually(&query, async || {
            Ok(serde_json::from_str::<Value>(&http_get(prometheus.port, &path)?.1)?["data"]["result"][0]
                .is_object())
        })
        .await?;
    }
    writers.stop().await?;
    stack.caught_up().await?;
    let depth = async || {
        Ok(
            relay.metric(r#"postrider_queue_messages{queue="billing",role="main"}"#)?
                == relay.published()? as f64,
        )
    };
    eventually("the queue's depth", depth).await?;
    promtool(&["check", "metrics"], &http_get(relay.port, "/metrics")?.1).await?;
    Ok(())
}

#[tokio::test]
async fn counters_equal_the_audit_and_100000_keys_and_errors_add_no_series_and_few_logs()
-> Result<()> {
    let stack = stack().await?;
    stack.configure("[[route]]\nname = 'good'\nwhen = \"aggregate == 'order'\"")?;
    let add = "ALTER TABLE outbox ADD correlation_id text DEFAULT 'talk'";
    stack.sql.run(add).await?;
    let relay = Relay::spawn(stack.command(&["run", "--log-format", "json"]))?;
    relay.reaches("streaming").await?;
    let at_start = series(&relay)?;
    assert_eq!(
        [
            relay.metric(r#"postrider_events_published_total{route="good"}"#)?,
            relay.metric("postrider_commit_to_confirm_seconds_count")?
        ],
        [0.0; 2]
    );
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_type, aggregate_id, payload)
            SELECT 'stray' || n, n, 'private-payload' FROM generate_series(1, 100000) n",
        )
        .await?;
    stack.insert(5000, 5000).await?;
    stack.caught_up().await?;

    let bytes = stack
        .sql
        .number("SELECT sum(length(payload)) FROM outbox WHERE aggregate_type = 'order'")
        .await?;
    assert_eq!(stack.audit_where("aggregate_type = 'order'").await?, CLEAN);
    let counters = [
        (r#"postrider_events_published_total{route="good"}"#, 5001),
        (r#"postrider_published_bytes_total{route="good"}"#, bytes),
        ("postrider_commit_to_confirm_seconds_count", 5001),
        (
            r#"postrider_events_parked_total{reason="no_route"}"#,
            100_000,
        ),
        (r#"postrider_dead_letters{state="dead"}"#, 100_000),
    ];
    for (name, wanted) in counters {
        eventually(name, async || Ok(relay.metric(name)? == wanted as f64)).await?;
    }
    assert_eq!(series(&relay)?, at_start);
    let served = ["/metrics", "/status"]
        .map(|path| http_get(relay.port, path).unwrap().1)
        .concat();
    let log = relay.terminate().await?;
    assert!(
        log.lines().count() < 150
            && ![&log, &served]
                .iter()
                .any(|text| text.contains("private-payload") || text.contains("s3cret"))
    );
    let lines = log
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<Value>, _>>()?;
    assert!(
        lines
            .iter()
            .any(|line| line["event_id"] == "1" && line["correlation_id"] == "talk")
    );
    Ok(())
}

#[tokio::test]
async fn memory_stays_flat_when_nothing_scrapes() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[rabbitmq]\nstream_url = '${STREAM_URL}'\n[[route]]\nstream = 'all'")?;
    let relay = stack.relay().await?;
    let resident_after = async |events| {
        stack.insert(events, events).await?;
        stack.caught_up().await?;
        relay.metric("process_resident_memory_bytes")
    };
    let warm = resident_after(60_000).await?;
    let later = resident_after(300_000).await?;
    assert!(later < warm + 8e6, "{warm} grew to {later}");
    Ok(())
}

#[tokio::test]
async fn the_relays_span_is_a_child_of_the_producers_and_the_consumer_gets_it() -> Result<()> {
    let stack = stack().await?;
    let (endpoint, exported) = collector()?;
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let producer = "00f067aa0ba902b7";
    let sampled = format!("00-{trace}-{producer}-01");
    let unsampled = format!("00-{}-{producer}-00", "ab".repeat(16));
    stack
        .sql
        .run("ALTER TABLE outbox ADD traceparent text")
        .await?;
    stack.setup().await?;
    stack
        .sql
        .run(&format!(
            "INSERT INTO outbox (aggregate_id, traceparent)
            VALUES ('a', '{sampled}'), ('a', '{unsampled}')"
        ))
        .await?;
    let mut command = stack.command(&["run", "--once"]);
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    Finished::run(command, "").await?.ok()?;

    let handed_on: Vec<_> = stack
        .amqp
        .drain(QUEUE)
        .await?
        .iter()
        .map(|message| message.header("traceparent").unwrap())
        .collect();
    let ["00", same_trace, relay_span, "01"] = handed_on[0].split('-').collect::<Vec<_>>()[..]
    else {
        panic!("{handed_on:?}")
    };
    assert_eq!(same_trace, trace);
    assert_eq!(&handed_on[1], &unsampled);
    // A Span's first fields in protobuf: trace_id, span_id and parent_span_id.
    let exported = const_hex::encode(&*exported.lock().unwrap());
    assert!(
        exported.contains(&format!("0a10{trace}1208{relay_span}2208{producer}"))
            && !exported.contains(&"ab".repeat(16))
    );
    assert!(
        ["send outbox", "messaging.destination.name", "postrider"]
            .iter()
            .all(|text| exported.contains(&const_hex::encode(text)))
    );
    Ok(())
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_neither_delivery_nor_a_stop() -> Result<()> {
    let stack = stack().await?;
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let mut command = stack.command(&["run"]);
    command
        .env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://{}", silent.local_addr()?),
        )
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
    let relay = Relay::spawn(command)?;
    relay.reaches("streaming").await?;
    stack.insert(10_000, 1000).await?;
    stack.caught_up().await?;
    relay.terminate().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn exporter_settings_that_do_not_suit_cost_only_the_traces() -> Result<()> {
    let stack = stack().await?;
    let (endpoint, exported) = collector()?;
    stack.setup().await?;
    let drain_with = async |variables: &[(&str, &str)]| {
        stack.insert(1, 1).await?;
        let mut command = stack.command(&["run", "--once"]);
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
        for (name, value) in variables {
            command.env(format!("OTEL_EXPORTER_OTLP_{name}"), value);
        }
        Finished::run(command, "").await
    };
    let grpc = ("PROTOCOL", "grpc");
    for (variable, phrase) in [
        (grpc, "TRACES_PROTOCOL=http/protobuf"),
        (("CERTIFICATE", "missing.pem"), "can't read missing.pem"),
    ] {
        drain_with(&[variable])
            .await?
            .expect(0, &["no traces", phrase])?;
    }
    assert!(exported.lock().unwrap().is_empty());
    let http = ("TRACES_PROTOCOL", "http/protobuf");
    drain_with(&[grpc, http, ("COMPRESSION", "gzip")])
        .await?
        .ok()?;
    assert!(!exported.lock().unwrap().is_empty());
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn traces_reach_a_collector_that_has_its_own_authority_and_wants_a_certificate() -> Result<()>
{
    let stack = stack().await?;
    let files = crate::tls::certificates().await?;
    let port = free_port();
    // It prints what it is sent. It would end with its input, so that is a pipe.
    let options = "s_server -quiet -cert both.crt -key both.key -CAfile root.crt -Verify 1 \
        -verify_return_error -accept";
    let mut server = Command::new("sh");
    server
        .args(["-c", "mkfifo input && exec \"$@\" <> input", "sh"])
        .arg(install::openssl()?)
        .args(options.split(' '))
        .arg(format!("127.0.0.1:{port}"))
        .current_dir(files.path());
    let _server = Daemon::start(&mut server, files.path().join("log"), Signal::SIGKILL)?;
    let mut command = stack.command(&["run"]);
    command.env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("https://localhost:{port}"),
    );
    command.env("OTEL_BSP_SCHEDULE_DELAY", "100");
    for (name, file) in [
        ("CERTIFICATE", "root.crt"),
        ("CLIENT_CERTIFICATE", "client.crt"),
        ("TRACES_CLIENT_KEY", "client.key"),
    ] {
        command.env(
            format!("OTEL_EXPORTER_OTLP_{name}"),
            files.path().join(file),
        );
    }
    let relay = Relay::spawn(command)?;
    relay.reaches("streaming").await?;
    eventually("a span", async || {
        stack.insert(1, 1).await?;
        let received = std::fs::read(files.path().join("log"))?;
        Ok(String::from_utf8_lossy(&received).contains("send outbox"))
    })
    .await
}

#[tokio::test]
async fn the_metrics_and_their_reference_are_the_same() -> Result<()> {
    let stack = stack().await?;
    let reference = std::fs::read_to_string(install::repository().join("docs/monitoring.md"))?;
    stack.files.write("schema.json", "{}")?;
    let contract = "[[contract]]\ntype = 'A'\nschema = 'schema.json'\ndeprecated = true";
    stack.configure(&(with_limited_queue().await? + contract))?;
    let served = http_get(stack.relay().await?.port, "/metrics")?.1;
    for name in served
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
    {
        assert!(
            reference.contains(name) && served.contains(&format!("# HELP {name} ")),
            "{name}"
        );
    }
    for name in reference
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("postrider_"))
    {
        assert!(served.contains(name), "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn the_debug_log_tells_each_events_story_without_its_payload_or_key() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let insert = "INSERT INTO outbox (aggregate_type, aggregate_id, payload) VALUES
        ('order', 'private-key', 'private-payload'), ('order', 'private-key', 'private-payload'),
        ('stray', 'private-key', 'private-payload')";
    stack.sql.run(insert).await?;
    let arguments = [
        "run",
        "--once",
        "--log-format",
        "json",
        "--log-level",
        "debug",
    ];
    let log = stack.cli(&arguments).await?.stderr;

    let lines: Vec<serde_json::Value> = log
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    let story = |id: &str| -> Vec<&str> {
        let about_it =
            |line: &&serde_json::Value| line["level"] == "DEBUG" && line["event_id"] == id;
        let lines = lines.iter().filter(about_it);
        lines.filter_map(|line| line["message"].as_str()).collect()
    };
    let waits = "waits for the broker to answer an earlier event of its key";
    let stored = "stored as a dead letter, with the reason unroutable";
    assert_eq!(story("1"), ["read", "sent", "confirmed"]);
    assert_eq!(story("2"), ["read", waits, "sent", "confirmed"]);
    assert_eq!(story("3"), ["read", "sent", stored]);
    assert!(!log.contains("private"), "{log}");
    Ok(())
}
