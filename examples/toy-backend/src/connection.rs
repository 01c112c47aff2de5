//! One TCP connection, on which any number of calls can be under way.

use std::collections::HashMap;

use lock_core::{Result, driver::util::Endpoint};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::{mpsc, oneshot},
};

use crate::{
    error,
    protocol::{Call, Reply, Row, line},
};

/// A call, and where its reply goes.
type Pending = (Call, oneshot::Sender<Reply>);

pub(crate) struct Connection {
    calls: mpsc::UnboundedSender<Pending>,
}

impl Connection {
    pub(crate) async fn open(endpoint: Endpoint) -> Result<Self> {
        let stream = TcpStream::connect(endpoint.address()).await.map_err(error::cannot_connect)?;
        stream.set_nodelay(true).map_err(error::cannot_connect)?;
        let (calls, unsent) = mpsc::unbounded_channel();
        endpoint.clone().spawn(async move {
            exchange(stream, unsent).await;
            endpoint.close();
        });
        Ok(Self { calls })
    }

    /// Waits for the reply for as long as the connection lasts.
    pub(crate) async fn send(&self, call: Call) -> Result<Vec<Row>> {
        let (reply, replied) = oneshot::channel();
        self.calls.send((call, reply)).map_err(|_| error::unanswered())?;
        replied.await.map_err(|_| error::unanswered())?.map_err(error::refused)
    }
}

/// Writes calls and hands out replies. It returns at the first trouble, which fails every call that
/// is under way.
async fn exchange(stream: TcpStream, mut unsent: mpsc::UnboundedReceiver<Pending>) -> Option<()> {
    let (reader, mut writer) = stream.into_split();
    let mut lines = BufReader::new(reader).lines();
    let mut unanswered = HashMap::new();
    let mut last_tag = 0;
    loop {
        tokio::select! {
            next = unsent.recv() => {
                let (call, reply) = next?;
                last_tag += 1;
                unanswered.insert(last_tag, reply);
                writer.write_all(line(last_tag, call).as_bytes()).await.ok()?;
            }
            text = lines.next_line() => {
                let (tag, reply): (u64, Reply) = serde_json::from_str(&text.ok()??).ok()?;
                // The caller may have stopped waiting.
                let _ = unanswered.remove(&tag)?.send(reply);
            }
        }
    }
}
