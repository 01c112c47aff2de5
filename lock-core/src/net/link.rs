//! One connection, which is closed at the first sign of trouble.

use std::{net::SocketAddr, ops::Deref, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{sync::SetOnce, time::timeout};

use super::{
    reconnect::{addresses_of, resolve},
    tasks::spawn,
};
use crate::{
    api::{Error, ErrorKind, Result},
    config::Host,
};

/// Where a connection goes, and whether it is still open. Clones stand for the same connection.
#[derive(Clone, Debug)]
pub struct Endpoint {
    host: Host,
    address: SocketAddr,
    closed: Arc<SetOnce<()>>,
}

impl Endpoint {
    pub(super) fn new(host: Host, address: SocketAddr) -> Self {
        Self { host, address, closed: Arc::default() }
    }

    /// The server as it was named, which is what TLS verifies.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// The one of the host's addresses to connect to. It means nothing for a [socket](Host::socket).
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether the host's name still has this address, and no other.
    pub async fn is_only_address(&self) -> bool {
        addresses_of(self.host.clone(), resolve).await.is_ok_and(|found| found == [self.address])
    }

    /// Runs a job of the connection as [`spawn`] does, and stops it when the connection is closed.
    pub fn spawn(&self, job: impl Future + Send + 'static) {
        let closed = self.closed();
        spawn(async move {
            tokio::select! {
                biased;
                () = closed => {}
                _ = job => {}
            }
        });
    }

    /// Fails the calls that are under way. The next call gets a new connection.
    pub fn close(&self) {
        let _ = self.closed.set(());
    }

    /// Whether the connection has been closed.
    pub fn is_closed(&self) -> bool {
        self.closed.initialized()
    }

    /// Resolves once the connection has been closed.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        let closed = self.closed.clone();
        async move { *closed.wait().await }
    }
}

/// Closes a connection when it is dropped, also one that was never completed.
pub(super) struct CloseOnDrop(pub(super) Endpoint);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// A driver's connection `T`, with its [`Endpoint`]. Dropping it closes the connection.
pub struct Link<T> {
    pub(super) endpoint: CloseOnDrop,
    pub(super) connection: T,
}

impl<T> Link<T> {
    /// Where the connection goes.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint.0
    }

    /// Awaits a request. If that takes longer than `limit`, it closes the connection, which may have
    /// fallen silent. Fails with [`Unavailable`](ErrorKind::Unavailable) once it is closed.
    pub async fn call<O>(&self, limit: Duration, request: impl Future<Output = O>) -> Result<O> {
        let endpoint = self.endpoint();
        tokio::select! {
            biased;
            output = timeout(limit, request) => output.map_err(|_| {
                endpoint.close();
                no_answer(limit)
            }),
            _ = endpoint.closed.wait() => Err(Error::unavailable("the connection was lost")),
        }
    }

    /// Sends `requests` together, and returns their outputs in order. `limit` is the time from one
    /// answer to the next, so any number of them can finish on a link that works.
    pub async fn call_all<F: Future>(
        &self,
        limit: Duration,
        requests: impl IntoIterator<Item = F>,
    ) -> Result<Vec<F::Output>> {
        let mut pending = FuturesUnordered::new();
        for (index, request) in requests.into_iter().enumerate() {
            pending.push(request.map(move |output| (index, output)));
        }
        let mut outputs = Vec::with_capacity(pending.len());
        while let Some(output) = self.call(limit, pending.next()).await? {
            outputs.push(output);
        }
        outputs.sort_unstable_by_key(|(index, _)| *index);
        Ok(outputs.into_iter().map(|(_, output)| output).collect())
    }

    /// [`call`](Self::call), and then [`close_if_unavailable`](Self::close_if_unavailable).
    pub async fn request<O>(
        &self,
        limit: Duration,
        request: impl Future<Output = Result<O>>,
    ) -> Result<O> {
        self.close_if_unavailable(self.call(limit, request).await?)
    }

    /// Closes the connection if `result` says that a request's outcome is unknown.
    pub fn close_if_unavailable<O>(&self, result: Result<O>) -> Result<O> {
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            self.endpoint().close();
        }
        result
    }
}

impl<T> Deref for Link<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.connection
    }
}

/// Awaits `request`, and fails with [`Unavailable`](ErrorKind::Unavailable) after `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    timeout(limit, request).await.map_err(|_| no_answer(limit))?
}

fn no_answer(limit: Duration) -> Error {
    Error::unavailable(format!("no answer within {limit:?}"))
}
