//! A TCP proxy between two loopback ports, which can cut, silence or delay connections.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

use anyhow::Result;

const CLIENT: usize = 0;
const SERVER: usize = 1;

/// One connection through the proxy.
struct Pair {
    /// The sockets to the [`CLIENT`] and to the [`SERVER`].
    sockets: [TcpStream; 2],
    silenced: AtomicBool,
    /// The first bytes that the client sent.
    greeting: Mutex<Vec<u8>>,
}

#[derive(Default)]
struct Shared {
    pairs: Mutex<Vec<Arc<Pair>>>,
    refusing: AtomicBool,
    dropped: AtomicBool,
}

/// The proxy. It has threads of its own, so a test that blocks does not stall it.
pub struct Proxy {
    /// Where it listens.
    pub port: u16,
    shared: Arc<Shared>,
}

impl Proxy {
    /// Forwards to a port of 127.0.0.1.
    pub fn to(target: u16) -> Result<Self> {
        Self::with_delay(target, Duration::ZERO)
    }

    /// Forwards, with this delay in each direction.
    pub fn with_delay(target: u16, delay: Duration) -> Result<Self> {
        let port = crate::free_port();
        let shared = Arc::<Shared>::default();
        let listener = TcpListener::bind(("127.0.0.1", port))?;
        let state = shared.clone();
        std::thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !state.dropped.load(Relaxed))
            {
                if !state.refusing.load(Relaxed)
                    && let Ok(server) = TcpStream::connect(("127.0.0.1", target))
                {
                    let pair = Arc::new(Pair {
                        sockets: [client, server],
                        silenced: false.into(),
                        greeting: Mutex::default(),
                    });
                    state.pairs.lock().unwrap().push(pair.clone());
                    forward(pair.clone(), CLIENT, SERVER, delay);
                    forward(pair, SERVER, CLIENT, delay);
                }
            }
        });
        Ok(Self { port, shared })
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        for pair in self.shared.pairs.lock().unwrap().drain(..) {
            pair.close();
        }
    }

    /// From now on, drops all that is sent on the open connections whose first bytes contain `marker`,
    /// and tells neither end. New connections work.
    pub fn silence(&self, marker: &str) {
        for pair in self.shared.pairs.lock().unwrap().iter() {
            let greeting = pair.greeting.lock().unwrap();
            if String::from_utf8_lossy(&greeting).contains(marker) {
                pair.silenced.store(true, Relaxed);
            }
        }
    }

    /// Closes the client's end of every open connection, and does not tell the server.
    pub fn cut_clients(&self) {
        self.silence("");
        for pair in self.shared.pairs.lock().unwrap().iter() {
            let _ = pair.sockets[CLIENT].shutdown(Shutdown::Both);
        }
    }

    /// While down, it has no connections and closes new ones at once.
    pub fn set_down(&self, down: bool) {
        self.shared.refusing.store(down, Relaxed);
        if down {
            self.cut();
        }
    }

    /// How many connections it has accepted since the last cut.
    pub fn connections(&self) -> usize {
        self.shared.pairs.lock().unwrap().len()
    }
}

impl Pair {
    fn close(&self) {
        for socket in &self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn forward(pair: Arc<Pair>, from: usize, to: usize, delay: Duration) {
    let (send, receive) = mpsc::sync_channel::<(Instant, Vec<u8>)>(64);
    let writer = pair.clone();
    let _ = pair.sockets[from].set_nodelay(true);
    std::thread::spawn(move || {
        for (due, bytes) in receive {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if !writer.silenced.load(Relaxed) && (&writer.sockets[to]).write_all(&bytes).is_err() {
                break;
            }
        }
        if !writer.silenced.load(Relaxed) {
            writer.close();
        }
    });
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(read @ 1..) = (&pair.sockets[from]).read(&mut buffer) {
            if from == CLIENT
                && let Ok(mut greeting) = pair.greeting.lock()
                && greeting.len() < 256
            {
                greeting.extend(&buffer[..read]);
            }
            if send
                .send((Instant::now() + delay, buffer[..read].to_vec()))
                .is_err()
            {
                break;
            }
        }
    });
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.dropped.store(true, Relaxed);
        self.cut();
        // This wakes the thread that accepts connections, which then ends.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
