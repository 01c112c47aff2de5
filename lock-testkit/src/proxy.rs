//! A TCP proxy that misbehaves on request.

use std::{
    net,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    runtime::Builder,
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use crate::Port;

/// Stands between clients and one server, on a thread of its own, until it is dropped.
#[derive(Debug)]
pub struct Proxy {
    port: Port,
    rules: watch::Sender<Rules>,
    counts: Arc<Counts>,
    server: Arc<Mutex<String>>,
}

/// Connections are numbered as they arrive, so a bound covers those that exist, or all.
#[derive(Clone, Copy, Debug, Default)]
struct Rules {
    cut_below: u64,
    frozen_below: u64,
    drop_replies: bool,
    delay: Duration,
}

#[derive(Debug, Default)]
struct Counts {
    connections: AtomicU64,
    packets: AtomicU64,
    reply_bytes: AtomicU64,
}

/// Replaces text with other text of the same length. It misses text that spans two reads, so it
/// suits short replies only.
#[derive(Clone, Debug)]
pub(crate) struct Rewrite {
    pub(crate) from: String,
    pub(crate) to: String,
}

impl Rewrite {
    fn apply(&self, chunk: &mut [u8]) {
        let (from, to) = (self.from.as_bytes(), self.to.as_bytes());
        while let Some(start) = chunk.windows(from.len()).position(|window| window == from) {
            chunk[start..start + to.len()].copy_from_slice(to);
        }
    }
}

impl Proxy {
    /// Starts to forward to `server`, given as `host:port`.
    pub fn to(server: &str) -> Self {
        Self::rewriting(Port::reserve(), server, Vec::new())
    }

    /// As [`Self::to`], with `from` replaced in the server's replies by `to`, of the same length.
    #[doc(hidden)]
    pub fn replacing(server: &str, from: &str, to: &str) -> Self {
        Self::rewriting(Port::reserve(), server, vec![Rewrite { from: from.into(), to: to.into() }])
    }

    /// As [`Self::to`], on `port`, and with `rewrites` applied to what the server sends.
    pub(crate) fn rewriting(port: Port, server: &str, rewrites: Vec<Rewrite>) -> Self {
        let listener = net::TcpListener::bind(port.address()).unwrap();
        listener.set_nonblocking(true).unwrap();
        let server = Arc::new(Mutex::new(server.to_owned()));
        let proxy = Self { port, rules: watch::Sender::default(), counts: Arc::default(), server };
        let (rules, counts) = (proxy.rules.subscribe(), proxy.counts.clone());
        let accept = accept(listener, proxy.server.clone(), rules, counts, rewrites.into());
        thread::spawn(move || {
            Builder::new_current_thread().enable_all().build().unwrap().block_on(accept)
        });
        proxy
    }

    /// Where clients connect.
    pub fn address(&self) -> String {
        self.port.address()
    }

    /// Sends new connections to another server, as a name that moves does. The old ones stay.
    pub fn redirect(&self, server: &str) {
        server.clone_into(&mut self.server.lock());
    }

    /// Closes all connections, and every new one.
    pub fn cut(&self) {
        self.rules.send_modify(|rules| rules.cut_below = u64::MAX);
    }

    /// Holds back all data, on new connections too. On healing it is delivered, even if its sender
    /// has given up.
    pub fn freeze(&self) {
        self.rules.send_modify(|rules| rules.frozen_below = u64::MAX);
    }

    /// Freezes the connections that exist, and lets new ones through.
    pub fn strand(&self) {
        self.rules.send_modify(|rules| rules.frozen_below = self.connections());
    }

    /// Lets requests through and discards the replies. On healing those connections are closed.
    pub fn drop_replies(&self) {
        self.rules.send_modify(|rules| rules.drop_replies = true);
    }

    /// Delays data by this much in each direction, rounded up to the timer's millisecond.
    pub fn delay(&self, one_way: Duration) {
        self.rules.send_modify(|rules| rules.delay = one_way);
    }

    /// Ends every fault.
    pub fn heal(&self) {
        self.rules.send_modify(|rules| {
            let closing = rules.cut_below == u64::MAX || rules.drop_replies;
            let cut_below = if closing { self.connections() } else { rules.cut_below };
            *rules = Rules { cut_below, ..Rules::default() };
        });
    }

    /// How many connections clients have made.
    pub fn connections(&self) -> u64 {
        self.counts.connections.load(Relaxed)
    }

    /// How many times clients have sent something.
    pub fn packets(&self) -> u64 {
        self.counts.packets.load(Relaxed)
    }

    /// How many bytes the server has sent.
    pub fn reply_bytes(&self) -> u64 {
        self.counts.reply_bytes.load(Relaxed)
    }
}

async fn accept(
    listener: net::TcpListener,
    server: Arc<Mutex<String>>,
    rules: watch::Receiver<Rules>,
    counts: Arc<Counts>,
    rewrites: Arc<[Rewrite]>,
) {
    let listener = TcpListener::from_std(listener).unwrap();
    let mut dropped = rules.clone();
    loop {
        let client = tokio::select! {
            Ok((client, _)) = listener.accept() => client,
            _ = dropped.wait_for(|_| false) => return,
        };
        let number = counts.connections.fetch_add(1, Relaxed);
        let link = Link {
            number,
            rules: rules.clone(),
            counts: counts.clone(),
            rewrites: rewrites.clone(),
        };
        tokio::spawn(link.relay(client, server.lock().clone()));
    }
}

struct Link {
    number: u64,
    rules: watch::Receiver<Rules>,
    counts: Arc<Counts>,
    rewrites: Arc<[Rewrite]>,
}

impl Link {
    async fn relay(self, client: TcpStream, server: String) {
        let both_ways = async {
            let Ok(server) = TcpStream::connect(server).await else { return };
            let _ = (client.set_nodelay(true), server.set_nodelay(true));
            let ((from_client, to_client), (from_server, to_server)) =
                (client.into_split(), server.into_split());
            tokio::join!(
                self.pump(from_client, to_server, false),
                self.pump(from_server, to_client, true)
            );
        };
        let mut rules = self.rules.clone();
        tokio::select! {
            biased;
            _ = async { rules.wait_for(|rules| self.number < rules.cut_below).await.is_ok() } => {}
            () = both_ways => {}
        }
    }

    fn rewrite(&self, chunk: &mut [u8]) {
        // Where there are many, all are of addresses. One search spares nearly all chunks the rest.
        if self.rewrites.len() <= 1 || String::from_utf8_lossy(chunk).contains("127.0.0.1") {
            for rewrite in self.rewrites.iter() {
                rewrite.apply(chunk);
            }
        }
    }

    /// An empty chunk stands for the end of the stream, which is held back like data.
    async fn pump(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf, replies: bool) {
        let (queue, mut queued) = mpsc::unbounded_channel();
        let read = async move {
            let mut buffer = vec![0; 16 * 1024];
            loop {
                let length = from.read(&mut buffer).await.unwrap_or(0);
                if replies {
                    self.counts.reply_bytes.fetch_add(length as u64, Relaxed);
                    self.rewrite(&mut buffer[..length]);
                } else {
                    self.counts.packets.fetch_add(1, Relaxed);
                }
                if queue.send((Instant::now(), buffer[..length].to_vec())).is_err() || length == 0 {
                    return;
                }
            }
        };
        let write = async move {
            let mut rules = self.rules.clone();
            while let Some((arrived, chunk)) = queued.recv().await {
                let thawed = rules
                    .wait_for(|rules| self.number >= rules.frozen_below)
                    .await
                    .map(|rules| *rules);
                let Ok(Rules { delay, drop_replies, .. }) = thawed else { return };
                if !delay.is_zero() {
                    sleep_until(arrived + delay).await;
                }
                if !(replies && drop_replies) && to.write_all(&chunk).await.is_err() {
                    return;
                }
            }
        };
        tokio::join!(read, write);
    }
}
