//! The URLs of this backend. Everything about the cluster comes from `kube`'s own configuration.

use kube::config::{KubeConfigOptions, Kubeconfig};
use lock_core::{
    Error, Result,
    driver::{Host, LockUrl},
};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) struct Config {
    /// The Kubernetes namespace, if it is not the pod's or the context's.
    namespace: Option<String>,
    context: Option<String>,
    kubeconfig: Option<String>,
    /// When a request last went unanswered, in any session.
    pub(crate) last_outage: Mutex<Option<Instant>>,
}

impl Config {
    pub(crate) fn new(url: &LockUrl) -> Result<Self> {
        let invalid = |message| Err(Error::invalid(message));
        if url.credentials().is_some() || url.tls().is_some() {
            return invalid("credentials and TLS come from the service account or the kubeconfig");
        }
        let is_label = |name: &str| {
            let is_allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
            name.len() <= 63 && name.bytes().all(is_allowed)
        };
        let namespace = match (url.hosts(), url.segments()) {
            ([], []) => None,
            ([Host { name, port: 0, .. }], []) if is_label(name) => Some(name.clone()),
            _ => return invalid("it takes a Kubernetes namespace and no server, as in k8s://shop"),
        };
        let setting = |key| url.setting(key).map(str::to_owned);
        Ok(Self {
            namespace,
            context: setting("context"),
            kubeconfig: setting("kubeconfig"),
            last_outage: Mutex::default(),
        })
    }

    pub(crate) async fn load(&self) -> Result<kube::Config> {
        let options =
            KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => {
                let file = Kubeconfig::read_from(file).map_err(unusable)?;
                kube::Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?
            }
            (None, Some(_)) => kube::Config::from_kubeconfig(&options).await.map_err(unusable)?,
            (None, None) => kube::Config::infer().await.map_err(unusable)?,
        };
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        // The engine decides what is sent again, and when.
        config.default_retry = false;
        Ok(config)
    }
}

/// A parser's error may quote the file, tokens included, so only the line that it names is shown.
fn unusable(error: impl std::error::Error) -> Error {
    let message = error.to_string();
    let problem = match message.split_once("failed to parse kubeconfig") {
        Some((_, quoting)) => {
            let number = |text: &str| text.split([' ', ',', ':']).next()?.parse::<u32>().ok();
            let line = quoting.split("line ").skip(1).find_map(number);
            "the kubeconfig is malformed".to_owned()
                + &line.map_or(String::new(), |line| format!(" at line {line}"))
        }
        None => message.lines().next().unwrap_or_default().to_owned(),
    };
    Error::invalid(format!("no usable Kubernetes configuration: {problem}"))
}
