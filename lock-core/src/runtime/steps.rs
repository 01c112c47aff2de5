//! Ends the work that runs under a kept hold, before a forced release frees its name.
//!
//! A keep whose holder has left has no guard to wait for. But `lockctl run --token` may be running a
//! step of a pipeline under it. Each such step holds `<name>#step=<token>` shared.

use std::time::Duration;

use tokio::time::sleep;

use crate::api::{Guard, Holder, LockAdmin, Mode, Request, Result, Token, name};

/// How often to look for steps that have started since.
const POLL: Duration = Duration::from_millis(500);

/// Whether steps can run under `token`.
pub(crate) async fn is_kept(locks: &dyn LockAdmin, name: &str, token: Token) -> Result<bool> {
    let is_meant = |holder: &Holder| holder.has_token(token) && holder.kept_until().is_some();
    Ok(locks.inspect(name).await?.holders().iter().any(is_meant))
}

/// Returns once no step runs under `token`. None starts until the guard has ended.
pub(crate) async fn end_steps(
    locks: &dyn LockAdmin,
    name: &str,
    token: Token,
) -> Result<Option<Guard>> {
    let steps = format!("{name}#step={token}");
    // No step can have a name that is too long.
    if name::validate(&steps).is_err() {
        return Ok(None);
    }
    let revoke_all = async {
        loop {
            let status = locks.inspect(&steps).await?;
            let running = status.holders().iter().filter(|holder| holder.mode() == Mode::Shared);
            for token in running.filter_map(Holder::token) {
                locks.force_release(&steps, token).await?;
            }
            sleep(POLL).await;
        }
    };
    tokio::select! {
        biased;
        guard = locks.acquire(Request::new(&steps)) => guard.map(Some),
        failure = revoke_all => failure,
    }
}

/// Gives back what [`end_steps`] has returned.
pub(crate) async fn allow_steps(guard: Option<Guard>) {
    if let Some(guard) = guard {
        let _ = guard.release().await;
    }
}
