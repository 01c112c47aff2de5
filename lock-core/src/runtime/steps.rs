//! Ends the work that runs under a kept hold, before a forced release frees its name.
//!
//! A keep whose holder has left has no guard to wait for. But `lockctl run --token` may be running a
//! step of a pipeline under it. Each such step holds `<name>#step=<token>` shared.

use std::time::Duration;

use tokio::time::sleep;

use super::client::Engine;
use crate::api::{Guard, Holder, Mode, Request, Result, Token, name};

/// How often to look for steps that have started since.
const POLL: Duration = Duration::from_millis(500);

impl Engine {
    /// Returns once no step runs under `token`. None starts until the guard is dropped.
    pub(super) async fn end_steps(&self, name: &str, token: Token) -> Result<Option<Guard>> {
        let steps = format!("{name}#step={token}");
        let is_kept = |holder: &Holder| holder.has_token(token) && holder.kept_until().is_some();
        // No step can have a name that is too long.
        if !self.inspect(name).await?.holders().iter().any(is_kept)
            || name::validate(&steps).is_err()
        {
            return Ok(None);
        }
        let revoke_all = async {
            loop {
                let status = self.inspect(&steps).await?;
                let running =
                    status.holders().iter().filter(|holder| holder.mode() == Mode::Shared);
                for token in running.filter_map(Holder::token) {
                    self.revoke(&steps, token).await?;
                }
                sleep(POLL).await;
            }
        };
        tokio::select! {
            biased;
            guard = self.acquire(Request::new(&steps)) => guard.map(Some),
            failure = revoke_all => failure,
        }
    }
}
