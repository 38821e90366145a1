//! Clients that pipeline orders, and send again whatever a closed connection left unanswered.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
};

use redonce_testkit::eventually;

const DEPTH: usize = 16;
const KEY: &str = "orders";

trait Stream: Read + Write {}

impl<S: Read + Write> Stream for S {}

#[derive(Default)]
struct Counts {
    stop: AtomicBool,
    answered: AtomicU64,
    connections: AtomicU64,
}

/// Their threads panic at a refused connection, an error, or an order that has run twice.
pub(crate) struct Pipeliners(Arc<Counts>, Vec<JoinHandle<()>>);

impl Pipeliners {
    /// One for each address, which is `HOST:PORT` or `unix:PATH`. Order n of client c adds one to
    /// `orders:c`, and so must be answered with n.
    pub(crate) fn start(addresses: &[&str]) -> Self {
        let counts = Arc::new(Counts::default());
        let start = |(client, address): (usize, &&str)| {
            let (address, counts) = (address.to_string(), counts.clone());
            std::thread::spawn(move || order(client, &address, &counts))
        };
        let threads = addresses.iter().enumerate().map(start).collect();
        Self(counts, threads)
    }

    /// Waits until some more orders are answered.
    pub(crate) async fn progress(&self) {
        let goal = self.0.answered.load(Relaxed) + 200;
        eventually("orders are answered", || {
            assert!(!self.1.iter().any(JoinHandle::is_finished), "a client has failed");
            self.0.answered.load(Relaxed) >= goal
        })
        .await;
    }

    /// Holds the server's count against the answers, and gives how many connections were made.
    pub(crate) fn finish(self, server: &redonce_testkit::Server) -> u64 {
        self.0.stop.store(true, Relaxed);
        let clients = self.1.len();
        self.1.into_iter().for_each(|thread| thread.join().unwrap());
        let ran: i64 = (0..clients).map(|client| server.get(&format!("{KEY}:{client}"))).sum();
        assert_eq!(ran as u64, self.0.answered.load(Relaxed));
        self.0.connections.load(Relaxed)
    }
}

fn connect(address: &str) -> io::Result<Box<dyn Stream>> {
    Ok(match address.strip_prefix("unix:") {
        Some(path) => Box::new(UnixStream::connect(path)?),
        None => Box::new(TcpStream::connect(address)?),
    })
}

fn order(client: usize, address: &str, counts: &Counts) {
    let (mut unanswered, mut last) = (VecDeque::new(), 0);
    loop {
        let mut stream = match connect(address) {
            // The kernel had accepted it for a listener that closed in that instant.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
            stream => BufReader::new(stream.expect("no connection is refused")),
        };
        counts.connections.fetch_add(1, Relaxed);
        'connected: loop {
            while unanswered.len() < DEPTH && !counts.stop.load(Relaxed) {
                last += 1;
                unanswered.push_back(last);
            }
            if unanswered.is_empty() {
                return;
            }
            let requests = format!("INCR {KEY}:{client}\r\n").repeat(unanswered.len());
            let _ = stream.get_mut().write_all(requests.as_bytes());
            while let Some(expected) = unanswered.front() {
                let mut reply = String::new();
                if stream.read_line(&mut reply).unwrap_or(0) == 0 {
                    break 'connected;
                }
                assert_eq!(reply, format!(":{expected}\r\n"));
                unanswered.pop_front();
                counts.answered.fetch_add(1, Relaxed);
            }
        }
    }
}
