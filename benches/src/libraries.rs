//! Postrider's own publishing connection beside lapin's client, without Postgres.
//!
//! Both publish the same persistent, mandatory and confirmed messages into a quorum queue, with the
//! same window. Both start from the relay's `Message` type, and run in this process.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use postrider_delivery::{Brokers, Delivery, Node, Report, Settings};
use postrider_event::{Company, Message, Outcome, Protocol, Publish, SinkState, Ticket};
use postrider_testkit::{QUEUE, Result};

use crate::{
    lapin_publisher::{self, BATCH, LapinPublisher, MAX_UNCONFIRMED, relays_message},
    options::Options,
    report::{self, Row},
    run::{Content, Run},
    servers::Servers,
    usage::{Measured, Sample},
};

#[derive(Clone, Copy)]
enum Client {
    Postrider,
    Lapin { connections: usize },
}

const CLIENTS: [(&str, Client); 3] = [
    ("Postrider's sink", Client::Postrider),
    ("lapin, four connections", Client::Lapin { connections: 4 }),
    ("lapin, one connection", Client::Lapin { connections: 1 }),
];

/// Returns are checked with a steady trickle, so that they arrive among other messages' confirms.
const TRICKLE_MESSAGES: usize = 20_000;
const TRICKLE_PAUSE: Duration = Duration::from_micros(200);
const TRICKLE_MAX_UNCONFIRMED: usize = 100;

pub(crate) async fn compare(servers: &mut Servers, options: &Options) -> Result<()> {
    let run = Run {
        events: options.scaled(200_000),
        ..Run::default()
    };
    let mut rows = CLIENTS.map(|(name, _)| Row::new(name));
    for _ in 0..options.rounds {
        for ((_, client), row) in CLIENTS.into_iter().zip(&mut rows) {
            row.add(measure(servers, &run, client).await?);
        }
    }
    report::print(&rows);
    compare_returns(servers, options).await
}

async fn measure(servers: &mut Servers, run: &Run, client: Client) -> Result<Sample> {
    servers.prepare(run).await?;
    let url = &servers.stack.amqp_url;
    let messages = (0..run.events).map(|number| relays_message(number, run.payload_bytes));
    // In both arms the messages outlive the meter, so neither client pays for freeing them.
    let sample = match client {
        Client::Postrider => {
            let publishes: Vec<_> = messages.enumerate().map(to_publish).collect();
            let mut sink = SinkPublisher::connect(url).await?;
            let meter = servers.meter(Measured::ThisProcess);
            for batch in publishes.chunks(BATCH) {
                sink.wait_until_at_most(MAX_UNCONFIRMED - BATCH).await?;
                sink.publish(batch);
            }
            sink.wait_until_at_most(0).await?;
            meter.read(run.events)
        }
        Client::Lapin { connections } => {
            let messages: Vec<_> = messages.collect();
            let publishers = lapin_publisher::connect_many(url, connections).await?;
            let meter = servers.meter(Measured::ThisProcess);
            lapin_publisher::publish_all(&publishers, &messages, Content::LikeTheRelay).await?;
            meter.read(run.events)
        }
    };
    let depth = servers.stack.amqp.depth(QUEUE).await?;
    ensure!(depth == run.events, "the queue has {depth} messages");
    Ok(sample)
}

fn is_unroutable(number: usize) -> bool {
    number.is_multiple_of(10)
}

/// Counts how often each client reports the wrong message as returned.
async fn compare_returns(servers: &mut Servers, options: &Options) -> Result<()> {
    let run = Run::default();
    servers.prepare(&run).await?;
    let mut messages = Vec::new();
    let mut unroutable = 0;
    for number in 0..options.scaled(TRICKLE_MESSAGES) {
        let mut message = relays_message(number, run.payload_bytes);
        if is_unroutable(number) {
            message.routing_key = "nowhere".into();
            unroutable += 1;
        }
        messages.push(message);
    }
    let url = &servers.stack.amqp_url;
    let results = [
        ("Postrider's sink", trickle_to_sink(url, &messages).await?),
        ("lapin", trickle_to_lapin(url, &messages).await?),
    ];
    report::print_heading(&[
        "Client",
        "Unroutable",
        "Of those, reported as delivered",
        "Delivered, and reported as returned",
    ]);
    for (name, returned) in results {
        let rightly = returned.iter().filter(|&&n| is_unroutable(n)).count();
        report::print_cells(&[
            name,
            &unroutable.to_string(),
            &(unroutable - rightly).to_string(),
            &(returned.len() - rightly).to_string(),
        ]);
    }
    Ok(())
}

/// Tokio's timer can't wait for less than a millisecond.
async fn pause() -> Result<()> {
    Ok(tokio::task::spawn_blocking(|| std::thread::sleep(TRICKLE_PAUSE)).await?)
}

/// The numbers of the messages that the sink reports as returned.
async fn trickle_to_sink(url: &str, messages: &[Message]) -> Result<Vec<usize>> {
    let mut sink = SinkPublisher::connect(url).await?;
    for publish in messages.iter().cloned().enumerate().map(to_publish) {
        sink.wait_until_at_most(TRICKLE_MAX_UNCONFIRMED).await?;
        sink.publish(&[publish]);
        pause().await?;
    }
    sink.wait_until_at_most(0).await?;
    Ok(sink.failed)
}

/// The numbers of the messages whose confirms lapin resolves with a returned message.
async fn trickle_to_lapin(url: &str, messages: &[Message]) -> Result<Vec<usize>> {
    let publisher = LapinPublisher::connect(url).await?;
    let mut confirms: VecDeque<lapin::PublisherConfirm> = VecDeque::new();
    let mut confirmations = Vec::new();
    for message in messages {
        if confirms.len() > TRICKLE_MAX_UNCONFIRMED
            && let Some(oldest) = confirms.pop_front()
        {
            confirmations.push(oldest.await?);
        }
        confirms.push_back(publisher.publish(message, Content::LikeTheRelay).await?);
        pause().await?;
    }
    for confirm in confirms {
        confirmations.push(confirm.await?);
    }
    let mut returned = Vec::new();
    for (number, confirmation) in confirmations.into_iter().enumerate() {
        if confirmation.take_message().is_some() {
            returned.push(number);
        }
    }
    Ok(returned)
}

fn to_publish((number, message): (usize, Message)) -> Publish {
    Publish {
        broker: Default::default(),
        ticket: Ticket(number),
        message: Arc::new(message),
        sequence: Some(number as u64),
        is_replay: false,
        company: Company::None,
    }
}

/// Postrider's sink, with a count of the messages that it has yet to answer.
struct SinkPublisher {
    delivery: Delivery,
    in_flight: usize,
    /// The numbers of the messages that it has answered with a failure.
    failed: Vec<usize>,
}

impl SinkPublisher {
    async fn connect(url: &str) -> Result<Self> {
        let mut delivery = Delivery::start(&Brokers::new([Settings {
            nodes: Node::parse(url, Protocol::Amqp)?,
            uses_amqp: true,
            ..Settings::default()
        }]));
        let first = delivery.report().await;
        let is_up = matches!(first, Some(Report::State(_, SinkState::Up)));
        ensure!(is_up, "the sink did not connect: {first:?}");
        Ok(Self {
            delivery,
            in_flight: 0,
            failed: Vec::new(),
        })
    }

    fn publish(&mut self, batch: &[Publish]) {
        self.in_flight += batch.len();
        self.delivery.publish(batch.iter().cloned());
    }

    async fn wait_until_at_most(&mut self, in_flight: usize) -> Result<()> {
        while self.in_flight > in_flight {
            let report = self.delivery.report().await.context("the sink ended")?;
            let Report::Outcomes(outcomes) = report else {
                continue;
            };
            self.in_flight -= outcomes.len();
            for (Ticket(number), outcome) in outcomes {
                if let Outcome::Failed(_) = outcome {
                    self.failed.push(number);
                }
            }
        }
        Ok(())
    }
}
