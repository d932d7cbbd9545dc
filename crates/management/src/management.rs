//! The handle that readings are made through.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use postrider_delivery::{Node, Settings};
use postrider_event::{Fault, FaultKind, Result};
use tokio::sync::Mutex;

use crate::{
    api::{Api, Batch},
    endpoint::Endpoint,
    reading::{self, Purpose, Scope},
    topology::Topology,
    witness::Witness,
};

/// The longest that a reading takes, with connecting and waiting for the witness to be listed.
const DEADLINE: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// One broker's management API. Clones share their connections.
#[derive(Clone)]
pub struct Management(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    nodes: Vec<Node>,
    scope: Scope,
    api: OnceLock<Api>,
    witness: Mutex<Option<Arc<Witness>>>,
}

impl Management {
    /// Fails only if the URL is not valid. It connects at the first reading.
    pub fn new(url: &str, settings: &Settings) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            endpoint: Endpoint::parse(url)?,
            nodes: settings.nodes.clone(),
            scope: Scope::of(settings),
            api: OnceLock::new(),
            witness: Mutex::default(),
        })))
    }

    /// The API that the settings name, if they name one and use AMQP.
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        let url = settings.management_url.as_deref();
        let url = url.filter(|_| settings.uses_amqp);
        url.map(|url| Self::new(url, settings)).transpose()
    }

    /// Reads what the routes' exchanges lead to, as it is now. It is safe to cancel.
    ///
    /// It takes milliseconds, except that the first reading through an AMQP proxy waits up to five
    /// seconds for the broker's statistics. A fault only means that there is no reading: whatever
    /// its kind, the relay can go on without one.
    pub async fn read(&self) -> Result<Arc<Topology>> {
        self.read_for(Purpose::Routing).await
    }

    /// A reading for monitoring. It also has each `[[queue]]`, and the consumers and bytes from the
    /// broker's statistics, which are a few seconds old and may be turned off.
    pub async fn measure(&self) -> Result<Arc<Topology>> {
        self.read_for(Purpose::Monitoring).await
    }

    async fn read_for(&self, purpose: Purpose) -> Result<Arc<Topology>> {
        let scope = self.0.scope.clone();
        let read = move |batch: &Batch| reading::read(batch, &scope, purpose);
        Ok(Arc::new(self.ask(read).await?))
    }

    /// Closes the AMQP connection that identifies the broker. The next reading opens a new one.
    ///
    /// Call it whenever the publishing connections are replaced, since the AMQP URL's host may then
    /// stand for another broker.
    pub async fn disconnect(&self) {
        let witness = self.0.witness.lock().await.take();
        if let Some(witness) = witness {
            witness.broker.close().await;
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Batch) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let Some(node) = self.0.nodes.first() else {
            let what = "the management API needs an AMQP URL too";
            return Err(Fault::new(FaultKind::Config, what));
        };
        let api = self.0.api.get_or_init(|| Api::new(&self.0.endpoint, node));
        let answer = tokio::time::timeout(DEADLINE, self.ask_once_proven(api, question)).await;
        let too_slow = "could not be matched with the broker in time";
        answer.map_err(|_| api.fault(FaultKind::BrokerUnreachable, too_slow))?
    }

    async fn ask_once_proven<T: Send + 'static>(
        &self,
        api: &Api,
        question: impl FnOnce(&Batch) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let mut pause = FIRST_PAUSE;
        loop {
            let witness = self.witness().await?;
            let sought = witness.clone();
            let question = question.clone();
            let answer = api.batch(move |batch| {
                let is_listed = sought.is_listed(batch)?;
                is_listed.then(|| question(batch)).transpose()
            });
            if let Some(answer) = answer.await? {
                return Ok(answer);
            }
            if witness.was_listed() {
                // Its connection has ended unnoticed, or the API is now another broker's.
                self.disconnect().await;
            } else if witness.is_overdue() {
                return Err(other_broker(api));
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn witness(&self) -> Result<Arc<Witness>> {
        let mut kept = self.0.witness.lock().await;
        if let Some(witness) = &*kept
            && witness.broker.is_connected()
        {
            return Ok(witness.clone());
        }
        let witness = Arc::new(Witness::open(&self.0.nodes).await?);
        Ok(kept.insert(witness).clone())
    }
}

fn other_broker(api: &Api) -> Fault {
    let problem =
        "does not list the relay's own connection, so it seems to belong to another broker";
    api.fault(FaultKind::Setup, problem).with_fix(
        "Point `management_url` at the broker of the AMQP URL. If it is that broker: a login of \
        its own needs the `monitoring` tag, and AMQP through a proxy needs \
        `management_agent.disable_metrics_collector = false`.",
    )
}
