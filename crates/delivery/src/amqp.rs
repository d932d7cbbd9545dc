//! The sink for exchanges.

mod bindings;
mod broker;
mod encode;
mod line;
mod publisher;
pub(crate) mod rejected;
mod topology;
mod unconfirmed;
mod wire;

use std::sync::Arc;

use postrider_event::Result;

pub use self::{broker::Broker, topology::QueueDepth};
use self::{
    line::Line,
    publisher::{Backlog, Publisher},
};
use crate::{Pauses, Port, Settings, node::connect_any};

async fn declare(settings: &Settings, first_node: usize) -> Result<()> {
    let broker = Broker::connect_from(&settings.nodes, first_node).await?;
    broker.declare(settings).await?;
    broker.close().await;
    Ok(())
}

pub(crate) async fn run(settings: Arc<Settings>, mut port: Port) {
    let (mut backlog, mut pauses) = (Backlog::default(), Pauses::default());
    // After a failure the next node goes first, so that one that accepts and then fails is left.
    for first_node in 0.. {
        let session = async {
            let connect = async |node| Ok((Line::connect(node).await?, node));
            let ((), first) = tokio::try_join!(biased; declare(&settings, first_node), connect_any(&settings.nodes, first_node, connect))?;
            Publisher::new(first, &settings, &mut port, &mut backlog)
                .run()
                .await
        };
        match session.await {
            Ok(()) => return,
            Err(fault) => port.back_off(fault, &mut pauses).await,
        }
        if port.inbox.is_closed() {
            return;
        }
    }
}
