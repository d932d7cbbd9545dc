//! The status page, in a real browser.

use std::process::Command;

use postrider_testkit::{
    Finished, RabbitMq, Relay, Result, Scratch, Stack, eventually, http_get, install,
};

use crate::{BINARY, stack};

const FULL_AT_THREE: [(&str, &str); 2] = [("x-max-length", "3"), ("x-overflow", "reject-publish")];

/// The page's elements, after its script has run in a browser.
pub(crate) async fn rendered(relay: &Relay) -> Result<String> {
    let profile = Scratch::new()?;
    let mut browser = Command::new(install::chromium()?);
    let quiet = "--headless --disable-gpu --disable-quic --no-first-run \
        --disable-background-networking --disable-component-update --disable-sync";
    browser.args(quiet.split(' ')).args(
        nix::unistd::Uid::effective()
            .is_root()
            .then_some("--no-sandbox"),
    );
    browser
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args(["--virtual-time-budget=2500", "--dump-dom"]);
    browser.arg(format!("http://127.0.0.1:{}/", relay.port));
    let page = Finished::run(browser, "").await?.ok()?;
    Ok(page.split("<script").next().unwrap_or_default().to_owned())
}

#[tokio::test]
async fn the_page_shows_each_state_and_keeps_markup_in_names_as_text() -> Result<()> {
    let stack = Stack::start(BINARY, RabbitMq::shared().await?, "", &FULL_AT_THREE).await?;
    stack.configure(
        "[postgres]\n\
         publication = '<u>pub</u>'\n\
         [[route]]\n\
         name = '<img src=x>'\n\
         [[queue]]\n\
         name = '<b>queue</b>'",
    )?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type) VALUES ('stray')")
        .await?;
    eventually("the dead letter", async || {
        Ok(relay.status()?["server"]["dead_letters"]["dead"] == 1)
    })
    .await?;
    let steps = [
        ("SELECT 1", "streaming", "postrider dlq"),
        (
            "INSERT INTO outbox (aggregate_id) SELECT generate_series(1, 10)",
            "blocked",
            "With <code>management_url</code>, Postrider names any full queue",
        ),
        (
            r#"DROP PUBLICATION "<u>pub</u>""#,
            "halted",
            "&lt;u&gt;pub&lt;/u&gt;",
        ),
    ];
    for (change, state, phrase) in steps {
        stack.sql.run(change).await?;
        relay.reaches(state).await?;
        let page = rendered(&relay).await?;
        let shown = page
            .split(r#"id="state""#)
            .nth(1)
            .and_then(|rest| rest.split(['>', '<']).nth(1));
        assert_eq!(shown, Some(state));
        assert!(
            [phrase, "&lt;img src=x&gt;", "&lt;b&gt;queue"]
                .iter()
                .all(|text| page.contains(text))
                && !page.contains("<img src=\"x\""),
            "{page}"
        );
    }
    Ok(())
}

/// The banner's elements.
async fn banner(relay: &Relay) -> Result<String> {
    let page = rendered(relay).await?;
    let (_, rest) = page.split_once(r#"id="banner""#).unwrap();
    Ok(rest.split("</section>").next().unwrap().to_owned())
}

/// The commands that the banner has copy buttons for.
fn commands(banner: &str) -> Vec<&str> {
    let labels = banner.split(r#"aria-label="Copy "#).skip(1);
    labels.filter_map(|rest| rest.split('"').next()).collect()
}

#[tokio::test]
async fn the_banner_names_the_full_queue_its_limit_and_its_route_before_a_harmless_queue()
-> Result<()> {
    let broker = RabbitMq::shared().await?;
    let stack = Stack::start(BINARY, broker, "", &FULL_AT_THREE).await?;
    stack.amqp.declare_queue("archive", &[]).await?;
    stack.amqp.bind("archive", "outbox", "#").await?;
    stack.configure(&format!(
        "[rabbitmq]\nmanagement_url = '{}'\n\
        [[route]]\nname = 'other'\nwhen = \"type == 'Other'\"\nrouting_key = 'other'\n\
        [[route]]\nname = 'shop'",
        broker.management_url()
    ))?;
    let relay = stack.relay().await?;
    assert!(
        banner(&relay)
            .await?
            .contains(r#"class="card" data-tone="good""#)
    );
    stack.insert(10, 10).await?;
    relay.reaches("blocked").await?;
    eventually("both queues' problems", async || {
        let problems = &relay.status()?["problems"];
        Ok(problems[0]["queue"] == "orders" && problems[2]["queue"] == "archive")
    })
    .await?;
    let banner = banner(&relay).await?;
    let sentence = r#"Queue "orders" is full: 3 of 3 messages. Route "shop" waits for it"#;
    assert!(
        banner.contains(sentence) && !banner.contains('`'),
        "{banner}"
    );
    assert!(banner.contains(r#"class="card" data-tone="bad""#));
    Ok(())
}

#[tokio::test]
async fn dead_letters_turn_the_banner_red_and_its_commands_repair_them_in_a_shell() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[[route]]\nname = \"-it's $HOME\"")?;
    let relay = Relay::spawn(stack.command(&["run", "--slot", "shop"]))?;
    relay.reaches("streaming").await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type) VALUES ('stray')")
        .await?;
    eventually("the problem", async || {
        Ok(relay.status()?["problems"][0].is_object())
    })
    .await?;
    let shown = banner(&relay).await?;
    assert!(shown.contains(r#"class="card" data-tone="bad""#), "{shown}");
    assert!(shown.contains("no queue is bound") && shown.contains("Bind a queue"));

    stack.amqp.bind("orders", "outbox", "stray.*").await?;
    for command in commands(&shown) {
        let template = stack.command(&[]);
        let mut shell = Command::new("sh");
        let variables = template
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?)));
        let script = format!("postrider() {{ '{BINARY}' \"$@\"; }}; {command}");
        shell.args(["-c", &script]).envs(variables);
        Finished::run(shell, "").await?.ok()?;
    }
    assert_eq!(stack.amqp.depth("orders").await?, 1);
    Ok(())
}

#[tokio::test]
async fn the_page_and_the_metrics_show_what_is_spooled_and_why_but_no_key() -> Result<()> {
    let stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    broker.limit_queue(&stack.vhost, "orders", Some(3))?;
    stack.configure(
        "[rabbitmq]\nmanagement_url = '${MANAGEMENT_URL}'\n\
        [relay]\nwindow_events = 100\nmax_spool_bytes = 50000000\n\
        [[route]]\nname = 'idle'\nwhen = \"type == 'Other'\"\nrouting_key = 'other'\n\
        [[route]]\nname = 'shop'",
    )?;
    let relay = stack.relay().await?;
    let insert = "INSERT INTO outbox (aggregate_id, payload)
        SELECT 'private-' || n, 'private' FROM generate_series(1, 1003) n";
    stack.sql.run(insert).await?;
    let shows = async |series: &str, wanted: f64| {
        eventually(series, async || Ok(relay.metric(series)? == wanted)).await
    };
    let of_shop = r#"postrider_spooled_events{route="shop"}"#;
    shows(of_shop, 1000.0).await?;
    shows(r#"postrider_spooled_events{route="idle"}"#, 0.0).await?;
    shows(
        r#"postrider_spooled_events_by_cause{cause="refused"}"#,
        1000.0,
    )
    .await?;
    shows("postrider_spool_limit_bytes", 5e7).await?;
    assert!(relay.metric("postrider_spooled_bytes")? > 10_000.0);
    assert!(relay.metric("postrider_oldest_spooled_seconds")? > 0.0);

    let page = rendered(&relay).await?;
    let (_, card) = page
        .split_once(r#"id="spool-card" class="card">"#)
        .expect(&page);
    let card = card.split("</section>").next().unwrap();
    assert!(
        [">shop<", "a queue refuses them", ">1,000<"]
            .iter()
            .all(|text| card.contains(text)),
        "{card}"
    );
    assert!(
        page.contains(r#"Route "shop" waits for it, with 1,000 events spooled"#),
        "{page}"
    );
    let served = relay.status()?.to_string() + &http_get(relay.port, "/metrics")?.1;
    assert!(!served.contains("private"));

    broker.limit_queue(&stack.vhost, "orders", None)?;
    shows(of_shop, 0.0).await?;
    shows("postrider_spooled_bytes", 0.0).await?;
    shows("postrider_oldest_spooled_seconds", 0.0).await
}
