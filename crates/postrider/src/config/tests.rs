use postrider_event::{FaultKind, Result};

use super::Config;
use crate::cli::{Global, LogFormat};

/// No flags, whatever the environment has.
fn no_flags() -> Global {
    Global {
        config: None,
        postgres: None,
        amqp: None,
        management: None,
        password_files: Default::default(),
        table: None,
        no_table: false,
        slot: None,
        publication: None,
        listen: None,
        log_format: LogFormat::Text,
        log_level: tracing::Level::INFO,
        json: false,
    }
}

fn load_with(flags: Global, text: &str) -> Result<Config> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("postrider.toml");
    std::fs::write(&path, text).unwrap();
    Config::load(&Global {
        config: Some(path),
        ..flags
    })
}

fn load(text: &str) -> Config {
    load_with(no_flags(), text).unwrap()
}

fn refusal(text: &str) -> String {
    let fault = load_with(no_flags(), text).err().unwrap();
    assert_eq!(fault.kind, FaultKind::Config);
    fault.what
}

fn tables(config: &Config) -> Vec<&str> {
    config
        .outboxes
        .iter()
        .map(|outbox| &*outbox.table)
        .collect()
}

#[test]
fn an_empty_file_means_the_default_table_and_an_empty_list_means_none() {
    assert_eq!(tables(&load("")), ["public.outbox"]);
    assert!(load("outbox = []").outboxes.is_empty());
}

#[test]
fn a_flag_wins_over_the_file_whose_url_is_then_not_resolved() {
    let flags = Global {
        slot: Some("flag".into()),
        amqp: Some("amqp://localhost".into()),
        ..no_flags()
    };
    let text = "postgres.slot = 'file'\nrabbitmq.url = '${NOT_SET_ANYWHERE}'";
    assert_eq!(load_with(flags, text).unwrap().slot, "flag");
}

#[test]
fn the_table_flag_renames_an_only_table_and_chooses_among_several() {
    let with_table = |text| {
        load_with(
            Global {
                table: Some("b".into()),
                ..no_flags()
            },
            text,
        )
    };
    assert_eq!(
        tables(&with_table("outbox = [{ table = 'a' }]").unwrap()),
        ["b"]
    );
    assert_eq!(
        tables(&with_table("outbox = [{ table = 'a' }, { table = 'b' }]").unwrap()),
        ["b"]
    );
    assert!(with_table("outbox = [{ table = 'a' }, { table = 'c' }]").is_err());
}

#[test]
fn a_mistake_is_given_with_its_line_and_without_its_url() {
    let what = refusal("[relay]\nmax_held = 'amqp://me:hunter2@host'");
    assert!(what.contains("postrider.toml:2:"), "{what}");
    assert!(!what.contains("hunter2"), "{what}");
}

#[test]
fn values_that_break_a_rule_are_refused_by_name() {
    assert!(refusal("postgres.slot = 'Orders'").contains("as a slot's name"));
    assert!(refusal("relay.window_events = 0").contains("`window_events`"));
    assert!(refusal("outbox = [{ retention = '7d' }]").contains("`retention` needs"));
}

#[test]
fn the_hash_ignores_urls_and_only_routing_changes_the_routing_hash() {
    let plain = load("");
    assert_eq!(load("rabbitmq.url = 'amqp://localhost'").hash, plain.hash);
    let limited = load("relay.max_held = 7");
    assert_ne!(limited.hash, plain.hash);
    assert_eq!(limited.routing_hash, plain.routing_hash);
    assert_ne!(
        load("outbox = [{ source = 'shop' }]").routing_hash,
        plain.routing_hash
    );
}

#[test]
fn a_character_that_only_looks_right_is_named_as_the_cause() {
    for line in [
        "table\u{a0}= 'outbox'",
        "table =\u{a0}'outbox'",
        "table = “outbox”",
    ] {
        let what = refusal(&format!("[[outbox]]\n{line}\n"));
        assert!(what.contains("a curly quote or a special space"), "{what}");
    }
}

/// The login of the first AMQP node and of the first stream node, each as `user:password`.
fn broker_logins(config: &Config) -> [String; 2] {
    let broker = config.delivery.in_use().next().unwrap();
    [&broker.nodes, &broker.stream_nodes].map(|nodes| {
        let login = nodes[0].credentials().unwrap();
        format!("{}:{}", login.user, login.password)
    })
}

const LOGIN: &str = "[rabbitmq]\nuser = 'relay'\npassword = 'p@/%41$${'\n";

#[test]
fn a_sections_login_is_taken_as_written_by_each_url_that_has_none() {
    let urls = "url = 'amqp://one'\nstream_url = 'rabbitmq-stream://own:pass@one'";
    let config = load(&format!("{LOGIN}{urls}"));
    assert_eq!(broker_logins(&config), ["relay:p@/%41${", "own:pass"]);
}

#[test]
fn a_flag_that_replaces_the_files_url_does_not_get_that_urls_login() {
    let with_flag = |text: &str| {
        let flags = Global {
            amqp: Some("amqp://other".into()),
            ..no_flags()
        };
        let [amqp, _] = broker_logins(&load_with(flags, text).unwrap());
        amqp
    };
    assert_eq!(
        with_flag(&format!("{LOGIN}url = 'amqp://one'")),
        "guest:guest"
    );
    assert_eq!(with_flag(LOGIN), "relay:p@/%41${");
}

#[test]
fn a_password_without_quotes_is_refused_and_not_shown() {
    let what = refusal("[postgres]\npassword = 20270131");
    assert!(
        what.ends_with(":2: this value must be text, in quotes"),
        "{what}"
    );
}

const EU: &str = "[[broker]]\nname = 'eu'\nurl = 'amqp://mq-eu'\n";

#[test]
fn each_mistake_about_a_broker_is_named() {
    let many: String = (0..33)
        .map(|n| EU.replace("'eu'", &format!("'b{n}'")))
        .collect();
    for (config, words) in [
        (
            format!("{EU}[[route]]\nbroker = 'us'"),
            "route \"route-1\": there is no broker \"us\"",
        ),
        (
            "[[queue]]\nname = 'q'\nbroker = 'eu'".into(),
            "queue \"q\": there is no broker \"eu\"",
        ),
        (EU.repeat(2), "name \"eu\" is used twice"),
        (EU.replace("'eu'", "'default'"), "is that of [rabbitmq]"),
        (EU.replace("name = 'eu'\n", ""), "missing field `name`"),
        (
            EU.replace("'eu'", "'amqp://u:hunter2@h'"),
            ":2: a broker's name has 1 to 63",
        ),
        (
            "[[broker]]\nname = 'eu'".into(),
            "the [[broker]] \"eu\" has no `url`",
        ),
        (
            EU.replace("amqp:", "http:"),
            "broker \"eu\": the RabbitMQ URL is not valid",
        ),
        (EU.replace("[[broker]]", "[broker]"), "[[double brackets]]"),
        (many, "the limit is 32"),
    ] {
        let what = refusal(&config);
        assert!(what.contains(words) && !what.contains("hunter2"), "{what}");
    }
}

#[test]
fn the_default_brokers_flags_and_login_reach_no_other() {
    let flags = Global {
        amqp: Some("amqp://flag:secret@other".into()),
        management: Some("http://other".into()),
        ..no_flags()
    };
    let config = load_with(flags, &format!("{LOGIN}{EU}[[route]]\nbroker = 'eu'")).unwrap();
    assert_eq!(broker_logins(&config), ["guest:guest"; 2]);
    let eu = config.delivery.in_use().next().unwrap();
    assert_eq!(
        (eu.nodes[0].to_string(), &eu.management_url),
        ("mq-eu:5672".into(), &None)
    );
}

/// What the store and the streams know a config by.
fn identity(text: &str) -> (u64, Vec<String>) {
    let config = load_with(no_flags(), text).unwrap();
    let ids = config
        .router
        .policies()
        .map(|route| route.id.as_str().to_owned());
    (config.routing_hash, ids.collect())
}

#[test]
fn nothing_that_is_stored_depends_on_other_brokers_or_their_order() {
    let plain = identity("[[route]]");
    assert_eq!(
        plain.1,
        ["route-1 [amqp 1349cde127705c16 5440a178e3302a27]"]
    );
    assert_eq!(
        identity(&format!("{EU}[[route]]\nbroker = 'default'")),
        plain
    );

    let us = EU.replace("eu", "us");
    let routes = "[[route]]\nbroker = 'eu'\ncontinue = true\n[[route]]\nbroker = 'us'";
    assert_eq!(
        identity(&[EU, &us, routes].concat()),
        identity(&[&us, EU, routes].concat())
    );
}
