//! [Signals](crate::signals) as sockets that listen and never accept. Closing one resets those who have
//! connected. Their addresses are abstract, so they need no file, and reach one network namespace.

use std::{
    collections::BTreeMap,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    sync::Arc,
};

use futures_util::{FutureExt, future::select_all};
use lock_core::store::SignalWait;
use tokio::{net::UnixStream, sync::Semaphore, time::Instant};

use crate::signals::Changes;

#[derive(Default)]
pub(super) struct Listeners(BTreeMap<u64, io::Result<UnixListener>>);

impl Listeners {
    /// Raises signals before `script`, and lowers others after it.
    pub(super) fn around<T>(&mut self, changes: Changes, script: impl FnOnce() -> T) -> T {
        let listen = |id| UnixListener::bind_addr(&SocketAddr::from_abstract_name(address(id))?);
        self.0.extend(changes.raise.into_iter().map(|id| (id, listen(id))));
        let outcome = script();
        changes.lower.iter().for_each(|id| drop(self.0.remove(id)));
        outcome
    }
}

/// Each signal takes a descriptor, and one of `descriptors` for as long.
pub(super) fn wait(ids: &[u64], descriptors: Arc<Semaphore>) -> SignalWait {
    let lowered = |id| async move {
        UnixStream::connect(format!("\0{}", address(id))).await?.readable().await
    };
    let lowered = select_all(ids.iter().map(|id| Box::pin(lowered(*id))));
    let permits = descriptors.try_acquire_many_owned(ids.len() as u32);
    let lowered = async move {
        if let Ok(_permits) = permits {
            let _ = lowered.await;
        }
    };
    SignalWait { lowered: lowered.boxed(), prompt_from: Instant::now() }
}

fn address(id: u64) -> String {
    format!("lock-any:{id:016x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn wait_ends_when_one_signal_is_lowered_or_cannot_be_awaited() {
        let (mut raised, ids) = (Listeners::default(), vec![fastrand::u64(..), fastrand::u64(..)]);
        raised.around(Changes { raise: ids.clone(), lower: Vec::new() }, || ());
        let descriptors = Arc::new(Semaphore::new(2));
        let mut waiting = wait(&ids, descriptors.clone()).lowered;
        wait(&ids, descriptors.clone()).lowered.await;
        for _ in 0..100 {
            assert!((&mut waiting).now_or_never().is_none());
            tokio::task::yield_now().await;
        }
        raised.around(Changes { raise: Vec::new(), lower: vec![ids[1]] }, || ());
        waiting.await;
        wait(&ids[1..], descriptors).lowered.await;
    }
}
