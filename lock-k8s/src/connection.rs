//! Requests to the API server: a few at a time, and none while it has asked for a pause.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use http::{StatusCode, header};
use kube::{Client, core::Request};
use lock_core::{Error, ErrorKind, Result, driver::Tls};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep_until},
};

use crate::{
    config::Config,
    error::{malformed, of_client, refusal},
    proxy,
};

/// Each has a connection of its own.
const IN_FLIGHT: usize = 16;

const STARTING: Duration = Duration::from_secs(30);

pub(crate) type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

/// A pool of connections.
pub(crate) struct Connections {
    config: Arc<Config>,
    api: Mutex<Option<Arc<Api>>>,
    /// The making of a client, which goes on if the request that started it is dropped.
    connecting: tokio::sync::Mutex<Option<JoinHandle<Result<Api>>>>,
    in_flight: Semaphore,
    paused_until: Mutex<Instant>,
}

pub(crate) struct Api {
    pub(crate) client: Client,
    pub(crate) leases: Request,
    server: String,
}

pub(crate) struct Response {
    status: StatusCode,
    body: Vec<u8>,
    date: Option<Duration>,
}

impl Connections {
    pub(crate) fn new(config: &Arc<Config>) -> Self {
        Self {
            config: config.clone(),
            api: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
            in_flight: Semaphore::new(IN_FLIGHT),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    pub(crate) async fn api(&self) -> Result<Arc<Api>> {
        let mut connecting = self.connecting.lock().await;
        if let Some(api) = self.api.lock().clone() {
            return Ok(api);
        }
        // This reads files, and may run a program for a token.
        let config = self.config.clone();
        let start = || spawn_blocking(move || Handle::current().block_on(Api::new(&config)));
        let api = connecting.get_or_insert_with(start).await;
        *connecting = None;
        let api = api.map_err(|error| Error::from_cause(ErrorKind::Other, error))??;
        Ok(self.api.lock().insert(Arc::new(api)).clone())
    }

    /// Sends a request, and again if the server has turned it away with 429.
    pub(crate) async fn send(&self, request: impl Fn(&Request) -> Built) -> Result<Response> {
        let _permit = self.in_flight.acquire().await;
        loop {
            while let Some(until) = self.pause() {
                sleep_until(until).await;
            }
            let api = self.api().await?;
            let mut unanswered = Unanswered(Some((self, &api)));
            let answer = api.send(request(&api.leases).map_err(malformed)?).await;
            let (response, retry_after) =
                answer.inspect_err(|_| *self.config.last_outage.lock() = Some(Instant::now()))?;
            if response.is_forbidden() && self.is_recovering() {
                unanswered.0 = None;
                return Err(Error::unavailable(response.refusal().to_string()));
            }
            // After a 401, the configuration may have a new token.
            if response.status != StatusCode::UNAUTHORIZED {
                unanswered.0 = None;
            }
            if response.status != StatusCode::TOO_MANY_REQUESTS {
                return Ok(response);
            }
            *self.paused_until.lock() = Instant::now() + retry_after;
        }
    }

    /// An API server that has just started forbids everything, until it has read the Roles.
    fn is_recovering(&self) -> bool {
        self.config.last_outage.lock().is_some_and(|outage| outage.elapsed() < STARTING)
    }

    fn pause(&self) -> Option<Instant> {
        Some(*self.paused_until.lock()).filter(|until| *until > Instant::now())
    }
}

/// A request that fails or is dropped takes its pool along, whose idle connections may be as dead.
struct Unanswered<'a>(Option<(&'a Connections, &'a Arc<Api>)>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some((connections, used)) = self.0 {
            let mut current = connections.api.lock();
            if current.as_ref().is_some_and(|current| Arc::ptr_eq(current, used)) {
                *current = None;
            }
        }
    }
}

impl Api {
    async fn new(config: &Config) -> Result<Self> {
        // It installs a provider for rustls, without which `kube` may panic.
        Tls::default().load()?;
        let mut config = config.load().await?;
        let proxy = proxy::take(&mut config)?;
        let namespace = &config.default_namespace;
        let leases =
            Request::new(format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"));
        let server = config.cluster_url.authority().map_or("", |server| server.as_str());
        let mut server = server.rsplit('@').next().unwrap_or_default().to_owned();
        let client = match proxy {
            Some(proxy) => {
                server = format!("{server} through the proxy {}", proxy.uri());
                proxy::client(&config, &proxy)
            }
            None => Client::try_from(config),
        };
        let client = client.map_err(|error| match error {
            kube::Error::Auth(_) => of_client(ErrorKind::PermissionDenied, error),
            _ => Error::from_cause(ErrorKind::InvalidInput, error),
        })?;
        Ok(Self { client, leases, server })
    }

    /// Also returns for how long to pause, should the server be too busy.
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<(Response, Duration)> {
        let unanswered = |error| {
            let error = of_client(ErrorKind::Unavailable, error);
            let message = format!("{}: {error}", self.server);
            error.with_message(message)
        };
        let (head, body) =
            self.client.send(request.map(Into::into)).await.map_err(unanswered)?.into_parts();
        let body = body.collect_bytes().await.map_err(unanswered)?.into();
        let header = |name| head.headers.get(name)?.to_str().ok();
        let date = header(header::DATE).and_then(|date| httpdate::parse_http_date(date).ok());
        let date = date.and_then(|date| date.duration_since(UNIX_EPOCH).ok());
        let seconds = header(header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        let retry_after = Duration::from_secs(seconds.unwrap_or(1_u64).clamp(1, 60));
        Ok((Response { status: head.status, body, date }, retry_after))
    }
}

impl Response {
    /// The server's time, rounded down to a second.
    pub(crate) fn date(&self) -> Result<Duration> {
        self.date.ok_or_else(|| malformed("it has no Date header"))
    }

    /// Whether the API server itself says that the Lease does not exist. A proxy's 404 does not.
    pub(crate) fn is_absent(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && self.status_object()["details"]["kind"] == "leases"
    }

    /// A quota that is being updated is a conflict too. The write is then tried again, as it should be.
    pub(crate) fn is_conflict(&self) -> bool {
        self.status == StatusCode::CONFLICT
    }

    /// Where a list's `continue` token is too old, the server may name one that goes on from the same item.
    pub(crate) fn new_continue_token(&self) -> Option<String> {
        self.status_object()["metadata"]["continue"].as_str().map(str::to_owned)
    }

    pub(crate) fn is_success(&self) -> bool {
        self.status.is_success()
    }

    pub(crate) fn is_forbidden(&self) -> bool {
        self.status == StatusCode::FORBIDDEN
    }

    pub(crate) fn parse<T: k8s_openapi::serde::de::DeserializeOwned>(&self) -> Result<T> {
        if !self.status.is_success() {
            return Err(self.refusal());
        }
        serde_json::from_slice(&self.body).map_err(malformed)
    }

    fn refusal(&self) -> Error {
        refusal(self.status, self.status_object()["message"].as_str().unwrap_or("no message"))
    }

    fn status_object(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}
