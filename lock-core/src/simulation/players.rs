//! The tasks that make random requests in a run.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Client, TTL, checker::Checker, ms, network::Log};
use crate::api::{DistributedLock, ErrorKind, Fairness, LockAdmin, Mode, Request};

/// The longest hold, and the longest keep.
pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(20);

/// What the players of a run share.
pub(super) struct Game {
    pub(super) names: Vec<(String, Mutex<Checker>)>,
    /// No request is made after this.
    pub(super) ends: Instant,
    /// How long before its guard arrives a keep may have begun on the server.
    pub(super) keep_lead: Duration,
    /// How much faster a keep may run out than the clients' clocks say.
    pub(super) clock_rate: f64,
    pub(super) log: Log,
}

/// A request of each kind.
pub(crate) fn kinds(name: &str) -> [Request; 6] {
    let plain = || Request::new(name);
    [
        plain(),
        plain().with_fairness(Fairness::Unfair),
        plain().with_mode(Mode::Shared),
        plain().with_mode(Mode::Permit { limit: 2 }),
        plain().with_max_hold(ms(20)),
        plain().with_timeout(Duration::ZERO),
    ]
}

fn pick<T: Clone>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())].clone()
}

fn up_to(most: Duration) -> Duration {
    most.mul_f64(fastrand::f64())
}

fn random_request(name: &str) -> Request {
    let mut request = kinds(name)[pick(&[0, 0, 0, 1, 1, 2, 3, 4, 5])].clone();
    if fastrand::u8(..5) == 0 {
        request = request.with_timeout(up_to(ms(2000)));
    }
    if fastrand::u8(..12) == 0 {
        request = request.with_keep_for(pick(&[ms(500), ms(3000), LONGEST_HOLD]));
    }
    request
}

impl Game {
    fn any_name(&self) -> &(String, Mutex<Checker>) {
        &self.names[fastrand::usize(..self.names.len())]
    }

    /// Takes locks, and releases or drops them. Some requests are dropped while they wait.
    pub(super) async fn play(self: Arc<Self>, client: Client) {
        while Instant::now() < self.ends {
            sleep(up_to(pick(&[ms(0), ms(5), ms(500)]))).await;
            let (name, checker) = self.any_name();
            let request = random_request(name);
            let patience = if fastrand::u8(..4) == 0 { up_to(ms(200)) } else { Duration::MAX };
            let guard = match timeout(patience, client.acquire(request.clone())).await {
                Ok(Ok(guard)) => guard,
                Ok(Err(error)) => {
                    let timed_out =
                        matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable);
                    assert!(request.timeout.is_some() && timed_out, "{error}");
                    continue;
                }
                Err(_) => continue,
            };
            self.log.reach(case_of(&request));
            let kept_for = request.keep_for.map(|time| self.on_clients_clock(time));
            let kept_for = kept_for.map(|time| time.saturating_sub(self.keep_lead));
            let guard = checker.lock().granted(guard, kept_for);
            sleep(up_to(pick(&[
                ms(0),
                ms(0),
                ms(0),
                ms(1),
                ms(30),
                ms(30),
                ms(500),
                LONGEST_HOLD,
            ])))
            .await;
            let guard = checker.lock().finished(guard);
            let _ = timeout(up_to(ms(20)), guard.release()).await;
        }
    }

    /// Releases holds by force and extends them, with a pause of up to `pause` before each.
    pub(super) async fn operate(self: Arc<Self>, client: Client, pause: Duration) {
        while Instant::now() < self.ends {
            sleep(up_to(pause)).await;
            let (name, checker) = self.any_name();
            let Ok(status) = client.inspect(name).await else { continue };
            let holder = fastrand::choice(status.holders());
            let Some(token) = holder.and_then(|holder| holder.token()) else { continue };
            if fastrand::bool() {
                let keep_for = ms(1) + up_to(LONGEST_HOLD / 2);
                let until = Instant::now() + self.on_clients_clock(keep_for);
                if matches!(client.extend(name, token, keep_for).await, Ok(true)) {
                    checker.lock().extended(token, until);
                }
            } else {
                checker.lock().evicting(token);
                if matches!(client.force_release(name, token).await, Ok(true)) {
                    checker.lock().evicted(token);
                }
            }
        }
    }

    fn on_clients_clock(&self, keep_for: Duration) -> Duration {
        keep_for.div_f64(self.clock_rate.max(1.0))
    }
}

fn case_of(request: &Request) -> &'static str {
    match request.mode {
        _ if request.keep_for.is_some_and(|time| time > TTL) => "keep longer than the TTL",
        _ if request.fairness.is_some() => "unfair",
        Mode::Exclusive => "exclusive",
        Mode::Shared => "shared",
        Mode::Permit { .. } => "permit",
    }
}
