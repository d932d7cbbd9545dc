//! The view of the broker through its management API.

use lapin::{BasicProperties, types::AMQPValue, types::FieldTable};
use postrider_delivery::{Names, Node, Settings};
use postrider_event::{Destination, HeaderValue, Message, Properties, Protocol};
use postrider_management::{Certainty, Management};
use postrider_testkit::{Amqp, Proxy, RabbitMq, Result, Stack, eventually, free_port};
use serde_json::{Value, json};

use crate::{BINARY, stack};

/// A virtual host, seen by a user who has the `management` tag and no permission.
struct Vhost {
    broker: &'static RabbitMq,
    name: String,
    amqp: Amqp,
    settings: Settings,
}

impl Vhost {
    async fn new() -> Result<Self> {
        let broker = RabbitMq::shared().await?;
        let name = broker.new_vhost()?;
        let settings = Settings {
            nodes: Node::parse(&broker.add_user(&name, ["^$"; 3])?, Protocol::Amqp)?,
            exchanges: [("outbox".into(), None)].into(),
            ..Settings::default()
        };
        let amqp = Amqp::connect(&RabbitMq::url_at(broker.port, &name)).await?;
        Ok(Self {
            broker,
            name,
            amqp,
            settings,
        })
    }

    fn management(&self) -> Result<Management> {
        Ok(Management::new(
            &self.broker.management_url(),
            &self.settings,
        )?)
    }

    fn call(&self, method: &str, kind: &str, name: &str, body: Value) -> Result<()> {
        let path = format!("{kind}/{}/{name}", self.name);
        self.broker.manage(method, &path, &body)?;
        Ok(())
    }
}

fn message(routing_key: &str, region: &str) -> Message {
    Message {
        destination: Destination::Exchange("outbox".into()),
        routing_key: routing_key.into(),
        properties: Properties::default(),
        headers: vec![("region".into(), HeaderValue::Text(region.into()))],
        body: "".into(),
    }
}

#[tokio::test]
async fn a_reading_foresees_the_queues_that_the_broker_chooses() -> Result<()> {
    let vhost = Vhost::new().await?;
    for (name, kind) in [
        ("outbox", "topic"),
        ("regions", "headers"),
        ("rest", "fanout"),
    ] {
        vhost.call(
            "PUT",
            "exchanges",
            name,
            json!({"type": kind, "durable": true}),
        )?;
    }
    let policy = json!({"pattern": "^outbox$", "definition": {"alternate-exchange": "rest"}});
    vhost.call("PUT", "policies", "rest", policy)?;
    let queues = ["one word", "orders/é", "eu", "unmatched"];
    for queue in queues {
        vhost.amqp.declare_queue(queue, &[]).await?;
    }
    vhost.amqp.bind("one word", "outbox", "*").await?;
    vhost.amqp.bind("orders/é", "outbox", "order.#").await?;
    vhost.call(
        "POST",
        "bindings",
        "e/outbox/e/regions",
        json!({"routing_key": "#.paid"}),
    )?;
    vhost.call(
        "POST",
        "bindings",
        "e/regions/q/eu",
        json!({"arguments": {"region": "eu"}}),
    )?;
    vhost.call("POST", "bindings", "e/rest/q/unmatched", json!({}))?;

    let topology = vhost.management()?.read().await?;
    assert_eq!(topology.bound_queues("outbox").len(), queues.len());
    let channel = vhost.amqp.channel().await?;
    channel.confirm_select(Default::default()).await?;
    for key in ["", ".", "order", "order.", "order.paid", "bill.paid", "a.b"] {
        for region in ["eu", "us"] {
            let mut headers = FieldTable::default();
            headers.insert("region".into(), AMQPValue::LongString(region.into()));
            let properties = BasicProperties::default().with_headers(headers);
            let options = Default::default();
            let publish =
                channel.basic_publish("outbox".into(), key.into(), options, b"", properties);
            publish.await?.await?;
            let foreseen = topology.queues_taking(&message(key, region));
            assert!(
                foreseen
                    .iter()
                    .all(|own| own.certainty == Certainty::Certain)
            );
            for queue in queues {
                let taken = channel
                    .queue_purge(queue.into(), Default::default())
                    .await?;
                let is_foreseen = foreseen.iter().any(|own| own.name == queue);
                assert_eq!(taken == 1, is_foreseen, "{key:?} {region} {queue}");
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_very_next_reading_shows_a_new_limit() -> Result<()> {
    let vhost = Vhost::new().await?;
    for kind in ["classic", "quorum", "stream"] {
        vhost
            .amqp
            .declare_queue(kind, &[("x-queue-type", kind)])
            .await?;
        vhost.amqp.bind(kind, "outbox", kind).await?;
    }
    let management = vhost.management()?;
    let unrefusable = async || -> Result<[bool; 3]> {
        let topology = management.read().await?;
        Ok(["classic", "quorum", "stream"].map(|key| topology.cannot_refuse(&message(key, ""))))
    };
    let policy =
        |definition| json!({"pattern": "^[cq]", "apply-to": "queues", "definition": definition});
    vhost.call(
        "PUT",
        "policies",
        "p",
        policy(json!({"overflow": "reject-publish"})),
    )?;
    assert_eq!(unrefusable().await?, [true; 3]);
    vhost.call(
        "PUT",
        "operator-policies",
        "o",
        policy(json!({"max-length": 9})),
    )?;
    assert_eq!(unrefusable().await?, [false, false, true]);
    vhost.call("DELETE", "operator-policies", "o", json!({}))?;
    assert_eq!(unrefusable().await?, [true; 3]);
    let limit = json!({"overflow": "reject-publish", "max-length-bytes": 9});
    vhost.call("PUT", "policies", "p", policy(limit))?;
    assert_eq!(unrefusable().await?, [false, false, true]);
    Ok(())
}

#[tokio::test]
async fn many_queues_and_templated_exchanges_are_read_from_lists() -> Result<()> {
    let mut vhost = Vhost::new().await?;
    vhost.settings.templated_exchanges = vec![Names::of_template("n{{ type }}")];
    let full = [("x-overflow", "reject-publish"), ("x-max-length", "0")];
    for number in 0..30 {
        let name = format!("n{number}");
        vhost.amqp.declare_queue(&name, &full).await?;
        vhost.amqp.bind(&name, &name, "#").await?;
    }
    let topology = vhost.management()?.read().await?;
    assert_eq!(topology.bound_queues("n17"), ["n17"]);
    assert_eq!(topology.refusing_queues().len(), 30);
    Ok(())
}

#[tokio::test]
async fn the_broker_is_recognised_through_a_proxy_and_again_after_a_cut() -> Result<()> {
    let mut vhost = Vhost::new().await?;
    let proxy = Proxy::to(vhost.broker.port)?;
    let url = vhost.broker.add_user(&vhost.name, ["^$"; 3])?;
    let url = url.replace(&vhost.broker.port.to_string(), &proxy.port.to_string());
    vhost.settings.nodes = Node::parse(&url, Protocol::Amqp)?;
    let management = vhost.management()?;
    management.read().await?;
    proxy.set_down(true);
    eventually("a failed reading", async || {
        Ok(management.read().await.is_err())
    })
    .await?;
    proxy.set_down(false);
    management.read().await?;
    Ok(())
}

#[tokio::test]
async fn check_says_when_the_api_is_down_or_belongs_to_another_broker() -> Result<()> {
    let stack = stack().await?;
    // The twin has the same cluster name, user, virtual host and binding, and a connection.
    let twin = RabbitMq::start("").await?;
    twin.manage("PUT", &format!("vhosts/{}", stack.vhost), &json!({}))?;
    let amqp = Amqp::connect(&RabbitMq::url_at(twin.port, &stack.vhost)).await?;
    amqp.declare_queue("orders", &[]).await?;
    amqp.bind("orders", "outbox", "order.*").await?;
    let own = RabbitMq::shared().await?.management_url();
    let unseen = "only the management API shows other bindings";
    for (url, phrases) in [
        (
            own.clone(),
            ["belongs to this broker", "\"outbox\" has a binding"],
        ),
        (twin.management_url(), ["belong to another broker", unseen]),
        (
            format!("http://127.0.0.1:{}", free_port()),
            ["can't be reached", unseen],
        ),
        (
            own.replace("//", "//app:wrong@"),
            ["refuses the login", unseen],
        ),
    ] {
        stack
            .cli(&["check", "--management", &url])
            .await?
            .expect(0, &phrases)?;
    }
    Ok(())
}

#[tokio::test]
async fn check_trusts_the_amqp_urls_authority_for_https_and_fails_during_an_alarm() -> Result<()> {
    let files = crate::tls::certificates().await?;
    let folder = files.path().display();
    let amqps_port = free_port();
    let https_port = free_port();
    let broker = RabbitMq::start(&format!(
        "listeners.ssl.1 = 127.0.0.1:{amqps_port}\n\
        ssl_options.certfile = {folder}/both.crt\n\
        ssl_options.keyfile = {folder}/both.key\n\
        ssl_options.verify = verify_none\n\
        management.ssl.ip = 127.0.0.1\n\
        management.ssl.port = {https_port}\n\
        management.ssl.certfile = {folder}/both.crt\n\
        management.ssl.keyfile = {folder}/both.key"
    ))
    .await?;
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    let url = format!("https://127.0.0.1:{https_port}");
    let check = ["check", "--management", &url];
    stack
        .cli(&check)
        .await?
        .expect(0, &["UnknownIssuer", "cacertfile"])?;
    let amqps = RabbitMq::url_at(amqps_port, &stack.vhost).replace("amqp:", "amqps:");
    stack.amqp_url = format!("{amqps}?cacertfile={folder}/root.crt");
    stack
        .cli(&check)
        .await?
        .expect(0, &["belongs to this broker"])?;

    broker.set_alarm(true)?;
    eventually("check to fail", async || {
        stack
            .cli(&check)
            .await?
            .expect(1, &["alarm"])
            .map(|()| true)
    })
    .await
}
