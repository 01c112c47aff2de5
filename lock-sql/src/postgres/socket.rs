//! Logs in, and runs the connection until it is closed.
//!
//! A server process that waits for a lock or for a standby does not notice that its client has gone.
//! So a request that is given up is cancelled.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::util::{Endpoint, Timeouts, spawn},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_postgres::{AsyncMessage, CancelToken, Client, NoTls, config, tls::TlsConnect};
use tokio_util::either::Either;

use super::{config::Config, error::classify, listen::Listeners, password_file};
use crate::ssl_mode::SslMode;

#[cfg(unix)]
type Stream = Either<TcpStream, tokio::net::UnixStream>;
#[cfg(not(unix))]
type Stream = Either<TcpStream, TcpStream>;

pub(super) struct Socket {
    pub(super) client: Client,
    /// The connection's own address, if it is over TCP.
    pub(super) local: Option<SocketAddr>,
    /// Counts the requests that were sent and not answered.
    pub(super) unanswered: Arc<AtomicUsize>,
}

/// What one attempt to log in needs.
#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) config: Arc<Config>,
    pub(super) endpoint: Endpoint,
    pub(super) listeners: Option<Arc<Listeners>>,
}

impl Dialer {
    pub(super) async fn log_in(&self) -> Result<Socket> {
        let mode = match self.endpoint.host().socket() {
            Some(_) => SslMode::Disable,
            None => self.config.ssl_mode,
        };
        let failure = match self.attempt(mode).await? {
            Ok(socket) => return Ok(socket),
            Err(failure) => failure,
        };
        // As psql does, for a user whom pg_hba.conf admits only without TLS.
        let text = failure.as_db_error().map_or("", |refusal| refusal.message());
        if mode == SslMode::Prefer
            && ["SSL encryption", "SSL on"].iter().any(|words| text.contains(words))
            && let Ok(socket) = self.attempt(SslMode::Disable).await?
        {
            return Ok(socket);
        }
        Err(self.explain(classify(failure).error))
    }

    fn explain(&self, error: Error) -> Error {
        match self.config.password_file().filter(|file| password_file::is_exposed(file)) {
            Some(file) if error.kind() == ErrorKind::PermissionDenied => {
                let message =
                    format!("{error}; {file:?} was not read, since others may use it: chmod 600");
                error.with_message(message)
            }
            _ => error,
        }
    }

    /// The inner error is the server's, or comes from talking to it.
    async fn attempt(&self, mode: SslMode) -> Result<Result<Socket, tokio_postgres::Error>> {
        let mut login = self.config.login(self.endpoint.host()).await?;
        login.ssl_mode(match mode {
            SslMode::Disable => config::SslMode::Disable,
            SslMode::Prefer => config::SslMode::Prefer,
            _ => config::SslMode::Require,
        });
        #[cfg(feature = "tls")]
        if mode != SslMode::Disable {
            let (config, host) = (self.config.clone(), self.endpoint.host().clone());
            return self.start(&login, move || super::tls::connector(&config, &host)).await;
        }
        self.start(&login, || Ok(NoTls)).await
    }

    async fn start<T>(
        &self,
        login: &config::Config,
        tls: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Result<Result<Socket, tokio_postgres::Error>>
    where
        T: TlsConnect<Stream, Stream: Send + 'static, Future: Send> + Send,
    {
        let (stream, local) = self.dial().await?;
        let (client, mut connection) = match login.connect_raw(stream, tls()?).await {
            Ok(connected) => connected,
            Err(failure) => return Ok(Err(failure)),
        };
        let socket = Socket { client, local, unanswered: Arc::default() };
        let (this, token, unanswered) =
            (self.clone(), socket.client.cancel_token(), socket.unanswered.clone());
        let mut is_shut_down = self.config.is_shut_down.subscribe();
        spawn(async move {
            let mut running = pin!(async {
                while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                    if let (AsyncMessage::Notification(heard), Some(listeners)) =
                        (message, &this.listeners)
                    {
                        listeners.hear(heard.channel());
                    }
                }
            });
            let has_ended = tokio::select! {
                biased;
                _ = is_shut_down.wait_for(|is_shut_down| *is_shut_down) => false,
                () = this.endpoint.closed() => false,
                () = &mut running => true,
            };
            let is_at_work = unanswered.load(Relaxed) > 0;
            this.endpoint.close();
            let settings = this.config.url.settings();
            let limit = Timeouts::new(settings, settings.ttl).store_call();
            if is_at_work {
                let _ = timeout(limit, this.cancel(&token, tls)).await;
            }
            drop(is_shut_down);
            // A pooler passes a cancellation on only while its client is connected.
            if is_at_work && !has_ended {
                let _ = timeout(limit, running).await;
            }
        });
        Ok(Ok(socket))
    }

    async fn cancel<T>(&self, token: &CancelToken, tls: impl Fn() -> Result<T>) -> Result<()>
    where
        T: TlsConnect<Stream>,
    {
        let (stream, _) = self.dial().await?;
        token.cancel_query_raw(stream, tls()?).await.map_err(|error| classify(error).error)
    }

    async fn dial(&self) -> Result<(Stream, Option<SocketAddr>)> {
        let unreachable = |error: io::Error| Error::from_cause(ErrorKind::Unavailable, error);
        #[cfg(unix)]
        if let Some(folder) = self.endpoint.host().socket() {
            let path = folder.join(format!(".s.PGSQL.{}", self.endpoint.host().port));
            let stream = tokio::net::UnixStream::connect(path).await.map_err(unreachable)?;
            return Ok((Either::Right(stream), None));
        }
        let stream = TcpStream::connect(self.endpoint.address()).await.map_err(unreachable)?;
        stream.set_nodelay(true).map_err(unreachable)?;
        let local = stream.local_addr().map_err(unreachable)?;
        Ok((Either::Left(stream), Some(local)))
    }
}
