//! Tokio's `watch` channel, except that receivers wake in the order in which they began to wait.
//! Tokio wakes them in a random order, which only a build with `tokio_unstable` can seed.

use std::{ops::Deref, sync::Arc};

use futures_util::FutureExt;
use tokio::{
    sync::{
        Notify,
        watch::{self, Ref, error::RecvError},
    },
    task::unconstrained,
};

#[derive(Clone, Default)]
pub(crate) struct Sender<T> {
    inner: watch::Sender<T>,
    /// After `inner`, so that the receivers find the channel closed when this is dropped.
    waiters: WakeOnDrop,
}

#[derive(Clone, Default)]
struct WakeOnDrop(Arc<Notify>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.notify_waiters();
    }
}

impl<T> Sender<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { inner: watch::Sender::new(value), waiters: WakeOnDrop::default() }
    }

    pub(crate) fn subscribe(&self) -> Receiver<T> {
        Receiver { inner: self.inner.subscribe(), waiters: self.waiters.0.clone() }
    }

    pub(crate) fn send_replace(&self, value: T) -> T {
        let old = self.inner.send_replace(value);
        self.waiters.0.notify_waiters();
        old
    }

    pub(crate) fn send_if_modified(&self, modify: impl FnOnce(&mut T) -> bool) {
        if self.inner.send_if_modified(modify) {
            self.waiters.0.notify_waiters();
        }
    }

    pub(crate) fn borrow(&self) -> Ref<'_, T> {
        self.inner.borrow()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.inner.is_closed()
    }
}

pub(crate) struct Receiver<T> {
    inner: watch::Receiver<T>,
    waiters: Arc<Notify>,
}

impl<T> Receiver<T> {
    pub(crate) fn borrow_and_update(&mut self) -> Ref<'_, T> {
        self.inner.borrow_and_update()
    }

    pub(crate) async fn changed(&mut self) -> Result<(), RecvError> {
        loop {
            let woken = self.waiters.notified();
            if let Some(outcome) = unconstrained(self.inner.changed()).now_or_never() {
                return outcome;
            }
            woken.await;
        }
    }

    pub(crate) async fn wait_for(
        &mut self,
        mut condition: impl FnMut(&T) -> bool,
    ) -> Result<Ref<'_, T>, RecvError> {
        while !condition(&self.inner.borrow_and_update()) {
            self.changed().await?;
        }
        Ok(self.inner.borrow())
    }
}

impl<T> Deref for Receiver<T> {
    type Target = watch::Receiver<T>;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}
