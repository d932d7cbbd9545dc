//! The sink for exchanges. It connects and moves frames, and the [`Resender`] decides the rest.

use std::{sync::Arc, time::Duration};

use amq_protocol::frame::AMQPFrame;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all, select_all},
    stream::FuturesUnordered,
};
use postrider_event::{Result, SinkState};
use tokio::time::Instant;

use super::{
    broker::Broker,
    connection::Connection,
    faults::with_deadline,
    resender::{MAX_CONNECTIONS, Resender},
    socket::FrameSocket,
};
use crate::{
    connect::{Connected, connect_any},
    mailbox::Mailbox,
    node::Node,
    settings::Settings,
};

/// Publishes, in one session after another, until the mailbox is closed.
pub(crate) async fn run(settings: Arc<Settings>, mut mailbox: Mailbox) {
    let mut resender = Resender::new(settings.clone());
    // After a failure the next node goes first, so that one that accepts and then fails is left.
    for first_node in 0.. {
        match run_session(&settings, first_node, &mut mailbox, &mut resender).await {
            Ok(()) => return,
            Err(fault) => mailbox.back_off(fault).await,
        }
        if mailbox.inbox.is_closed() {
            return;
        }
    }
}

async fn run_session(
    settings: &Settings,
    first_node: usize,
    mailbox: &mut Mailbox,
    resender: &mut Resender,
) -> Result<()> {
    let declaring = declare(settings, first_node);
    let connecting = connect_any(&settings.nodes, first_node, FrameSocket::connect);
    let ((), Connected { connection, node }) = tokio::try_join!(biased; declaring, connecting)?;
    let mut session = Session {
        settings,
        mailbox,
        resender,
        node,
        epoch: Instant::now(),
        connections: vec![Connection::new(0, connection)],
        has_opened_more: false,
        opening: FuturesUnordered::new(),
    };
    let ended = session.publish().await;
    session.report_outcomes();
    session.resender.handle_session_ended();
    ended?;
    let connections = session.connections.into_iter();
    join_all(connections.map(|connection| connection.socket.close())).await;
    Ok(())
}

async fn declare(settings: &Settings, first_node: usize) -> Result<()> {
    let broker = Broker::connect_from(&settings.nodes, first_node).await?;
    broker.declare(settings).await?;
    broker.close().await;
    Ok(())
}

struct Session<'a> {
    settings: &'a Settings,
    mailbox: &'a mut Mailbox,
    resender: &'a mut Resender,
    /// The node that all its connections go to.
    node: &'a Node,
    /// The resender's time zero. The resender keeps no time from one session to the next.
    epoch: Instant,
    connections: Vec<Connection>,
    /// More connections are tried only once, since the broker may have a limit on them.
    has_opened_more: bool,
    opening: FuturesUnordered<BoxFuture<'a, Result<FrameSocket>>>,
}

/// What one of the connections has read.
struct Received {
    connection: usize,
    frame: Result<AMQPFrame>,
}

impl Session<'_> {
    /// Publishes until the mailbox is closed, or the connections must be replaced.
    async fn publish(&mut self) -> Result<()> {
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        if !self.resender.has_unsent() {
            self.mailbox.report_state(SinkState::Up);
        }
        while let Ok(batch) = self.mailbox.inbox.try_recv() {
            for publish in batch {
                self.resender.push(publish);
            }
        }
        self.resender.end_bursts();
        loop {
            self.follow_resender().await?;
            tokio::select! {
                biased;
                batch = self.mailbox.inbox.recv() => {
                    let Some(batch) = batch else {
                        return Ok(());
                    };
                    for publish in batch {
                        self.resender.push(publish);
                    }
                }
                _ = ticks.tick() => {
                    for connection in &mut self.connections {
                        connection.socket.keep_alive()?;
                    }
                    self.report_state()?;
                }
                Some(opened) = self.opening.next() => {
                    // A broker that allows no more connections is served on those that there are.
                    if let Ok(socket) = opened {
                        let number = self.resender.add_connection();
                        self.connections.push(Connection::new(number, socket));
                    }
                }
                received = next_frame(&mut self.connections) => {
                    let connection = &mut self.connections[received.connection];
                    connection.receive(received.frame?, self.resender, self.epoch).await?;
                    self.report_state()?;
                }
            }
        }
    }

    /// Does all that the resender asks for.
    async fn follow_resender(&mut self) -> Result<()> {
        for connection in &mut self.connections {
            connection.replace_channel_if_due(self.resender).await?;
        }
        if self.resender.wants_declare() {
            // Declaring can take long, and the outcomes so far need not wait for it.
            self.report_outcomes();
            declare(self.settings, 0).await?;
            self.resender.handle_declared();
        }
        let now = self.epoch.elapsed();
        while let Some((connection, publish)) = self.resender.poll_send(now) {
            self.connections[connection].send(&publish.message, self.resender);
        }
        if !self.has_opened_more && self.resender.wants_more_connections() {
            self.open_more_connections();
        }
        self.report_outcomes();
        Ok(())
    }

    fn open_more_connections(&mut self) {
        self.has_opened_more = true;
        let node = self.node;
        for _ in self.connections.len()..MAX_CONNECTIONS {
            let opening = async move { with_deadline(FrameSocket::connect(node)).await? };
            self.opening.push(opening.boxed());
        }
    }

    fn report_outcomes(&mut self) {
        self.mailbox.report_outcomes(self.resender.take_outcomes());
    }

    fn report_state(&mut self) -> Result<()> {
        let mut worst = SinkState::Up;
        for connection in &self.connections {
            let state = connection.state(self.resender)?;
            if state != SinkState::Up {
                worst = state;
            }
        }
        // A new connection that has yet to confirm anything has not ended an outage.
        if worst != SinkState::Up || !self.resender.awaits_first_answer() {
            self.mailbox.report_state(worst);
        }
        Ok(())
    }
}

/// Writes on all connections until one of them reads a frame. It is safe to cancel.
async fn next_frame(connections: &mut [Connection]) -> Received {
    let reads = connections
        .iter_mut()
        .map(|connection| connection.socket.next_frame().boxed());
    let (frame, connection, _) = select_all(reads).await;
    Received { connection, frame }
}
