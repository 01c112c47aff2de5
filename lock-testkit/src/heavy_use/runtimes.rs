//! Clients whose runtime stands still.

use std::{
    future::pending,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

use futures_util::FutureExt;
use lock_core::{DistributedLockExt, ErrorKind, Guard, Loss};
use tokio::{
    runtime::{Builder, Runtime},
    task::block_in_place,
};

use crate::{
    Kit,
    kit::SHORT,
    wait::{eventually, is_renewed, soon},
};

/// A runtime that is driven only during [`Self::drive`].
struct Stalled(Option<Runtime>);

impl Stalled {
    fn new() -> Self {
        Self(Some(Builder::new_current_thread().enable_all().build().unwrap()))
    }

    fn drive<T>(&self, work: impl Future<Output = T>) -> T {
        block_in_place(|| self.0.as_ref().unwrap().block_on(work))
    }

    fn lock(&self, kit: &Kit, settings: &str) -> Guard {
        self.drive(async { kit.client(settings).await.lock("a").await.unwrap() })
    }
}

impl Drop for Stalled {
    fn drop(&mut self) {
        // A plain drop would panic inside the test's runtime.
        self.0.take().unwrap().shutdown_background();
    }
}

/// An executor without Tokio and without timers.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut work, waker) = (pin!(work), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

pub async fn loss_is_told_on_another_runtime_while_the_clients_stands_still(kit: &Kit) {
    let (stalled, other) = (Stalled::new(), kit.client("").await);
    let guard = stalled.lock(kit, &format!("{SHORT}&thread=runtime"));
    let (lost, late_look) = (tokio::spawn(guard.lost()), guard.lost());
    let work = tokio::spawn(async move { guard.while_held(pending::<()>()).await });
    let _next = soon(other.lock("a")).await.unwrap();
    assert!(late_look.now_or_never().is_some(), "the next grant came before the loss");
    assert_eq!(soon(lost).await.unwrap(), Loss::Expired);
    assert_eq!(soon(work).await.unwrap().unwrap_err().kind(), ErrorKind::Lost);
}

pub async fn loss_is_told_without_a_runtime_while_the_clients_stands_still(kit: &Kit) {
    let stalled = Stalled::new();
    let guard = stalled.lock(kit, &format!("{SHORT}&thread=runtime"));
    let lost = guard.lost();
    let lost = thread::spawn(move || block_on(lost));
    let work = thread::spawn(move || block_on(guard.while_held(pending::<()>())));
    eventually("both are told", async || lost.is_finished() && work.is_finished()).await;
    assert_eq!(lost.join().unwrap(), Loss::Expired);
    assert_eq!(work.join().unwrap().unwrap_err().kind(), ErrorKind::Lost);
}

pub async fn client_on_its_own_thread_keeps_its_lock_while_the_runtime_stands_still(kit: &Kit) {
    let (stalled, other) = (Stalled::new(), kit.client("").await);
    let guard = stalled.lock(kit, "");
    is_renewed(&guard).await;
    assert!(other.try_lock("a").await.unwrap().is_none());
    stalled.drive(guard.release()).unwrap();
    assert!(other.try_lock("a").await.unwrap().is_some());
}
