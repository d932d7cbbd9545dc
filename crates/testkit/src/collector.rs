//! Takes traces.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

use anyhow::Result;

/// An OTLP receiver on loopback: its endpoint, and the bodies that it has been sent.
pub fn collector() -> Result<(String, Arc<Mutex<Vec<u8>>>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let bodies = Arc::<Mutex<Vec<u8>>>::default();
    let endpoint = format!("http://{}", listener.local_addr()?);
    let received = bodies.clone();
    std::thread::spawn(move || {
        for mut request in listener.incoming().flatten().map(BufReader::new) {
            let head: Vec<_> = (&mut request)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head
                .iter()
                .find_map(|line| {
                    line.to_lowercase()
                        .strip_prefix("content-length: ")?
                        .parse()
                        .ok()
                })
                .unwrap_or(0);
            let _ = (&mut request)
                .take(length)
                .read_to_end(&mut received.lock().unwrap());
            let _ = request
                .get_mut()
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
        }
    });
    Ok((endpoint, bodies))
}
