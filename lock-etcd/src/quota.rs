//! The size at which a server refuses all writes. Only its metrics tell that on every version.

use lock_core::driver::util::Endpoint;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

/// That of a server that has not been given another.
pub(crate) const STOCK: u64 = 2 << 30;
const METRIC: &str = "etcd_server_quota_backend_bytes ";
const LONGEST_REPLY: u64 = 16 << 20;

/// Asks a member that serves without TLS.
pub(crate) async fn read(endpoint: &Endpoint) -> Option<u64> {
    let mut stream = TcpStream::connect(endpoint.address()).await.ok()?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.ok()?;
    let mut lines = BufReader::new(stream.take(LONGEST_REPLY)).lines();
    loop {
        if let Some(bytes) = lines.next_line().await.ok()??.strip_prefix(METRIC) {
            return bytes
                .parse::<f64>()
                .ok()
                .filter(|bytes| *bytes > 0.0)
                .map(|bytes| bytes as u64);
        }
    }
}
