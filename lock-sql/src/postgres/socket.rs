//! Logs in, and runs the connection until it is closed.

use std::{io, net::SocketAddr, sync::Arc};

use lock_core::{Error, ErrorKind, Result, driver::util::Endpoint};
use tokio::net::TcpStream;
use tokio_postgres::{Client, NoTls, config, tls::TlsConnect};
use tokio_util::either::Either;

use super::{config::Config, error::classify, password_file};
use crate::ssl_mode::SslMode;

#[cfg(unix)]
type Stream = Either<TcpStream, tokio::net::UnixStream>;
#[cfg(not(unix))]
type Stream = Either<TcpStream, TcpStream>;

pub(super) struct Socket {
    pub(super) client: Client,
    /// The connection's own address, if it is over TCP.
    pub(super) local: Option<SocketAddr>,
}

/// What one attempt to log in needs.
pub(super) struct Dialer {
    pub(super) config: Arc<Config>,
    pub(super) endpoint: Endpoint,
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
            let tls = super::tls::connector(&self.config, self.endpoint.host())?;
            return self.start(&login, tls).await;
        }
        self.start(&login, NoTls).await
    }

    async fn start<T>(
        &self,
        login: &config::Config,
        tls: T,
    ) -> Result<Result<Socket, tokio_postgres::Error>>
    where
        T: TlsConnect<Stream, Stream: Send + 'static>,
    {
        let (stream, local) = self.dial().await?;
        let (client, connection) = match login.connect_raw(stream, tls).await {
            Ok(connected) => connected,
            Err(failure) => return Ok(Err(failure)),
        };
        let closing = self.endpoint.clone();
        self.endpoint.spawn(async move {
            let _ = connection.await;
            closing.close();
        });
        Ok(Ok(Socket { client, local }))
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
