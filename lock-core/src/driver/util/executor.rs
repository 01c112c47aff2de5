//! One Tokio task that runs a client's many small jobs.
//!
//! A request passes from its caller to an entry task, a batch and a connection, and its reply comes
//! back the same way. With a Tokio task for each, a second thread is woken on every trip, which
//! takes longer than the jobs do. `FuturesUnordered` has the same effect, since a job that wakes
//! another wakes the running task, and it cannot put one job before another.
//!
//! Measured with `cargo bench` on two cores, against a `tokio::spawn` for each job: `hot 8x1` is a
//! quarter faster on Redis and etcd, and an uncontended Redis cycle takes a quarter less CPU. Only
//! `64 names` on Redis is slower, by a fifth, since it no longer spreads over the cores.

use std::{
    any::Any,
    collections::VecDeque,
    future::poll_fn,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, MutexGuard};
use tokio::task::{AbortHandle, JoinHandle, coop::consume_budget};

use super::{runtime::ClientRuntime, shrink::shrink};
use crate::{host::Process, system::HashMap};

const BACKLOG_PER_ROUND: usize = 64;

tokio::task_local! {
    /// The executor of the client that the running task belongs to.
    static CURRENT: Weak<Inner>;
}

/// Runs `job` in the background, in the task that also runs the calling client's entries. That is
/// faster than `tokio::spawn`, which it falls back to outside a call from the engine.
///
/// The job must not block, and must come to an end once its session has been dropped. If it panics,
/// the client is closed.
pub fn spawn(job: impl Future<Output = ()> + Send + 'static) {
    match CURRENT.try_with(Weak::upgrade) {
        Ok(Some(executor)) => Executor(executor).spawn(job),
        _ => drop(tokio::spawn(job)),
    }
}

/// Ends a task when it is dropped.
pub(crate) struct AbortOnDrop(pub(crate) AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Clones are the same executor. It ends once they have been dropped and its jobs are done, or else
/// with its runtime.
#[derive(Clone)]
pub(crate) struct Executor(Arc<Inner>);

struct Inner {
    runtime: ClientRuntime,
    jobs: Arc<Mutex<Jobs>>,
    _task: AbortOnDrop,
}

impl Executor {
    /// `on_panic` is told of each job that panics.
    pub(crate) fn start(
        runtime: ClientRuntime,
        on_panic: impl Fn(&Panic) + Send + 'static,
    ) -> Self {
        Self(Arc::new_cyclic(|this| {
            let jobs = Arc::<Mutex<Jobs>>::default();
            let work = CURRENT.scope(this.clone(), Worker(jobs.clone()).work(on_panic));
            let task = AbortOnDrop(runtime.handle().spawn(until_forked(work)).abort_handle());
            Inner { runtime, jobs, _task: task }
        }))
    }

    /// Jobs run in the order in which they become ready.
    pub(crate) fn spawn(&self, job: impl Future + Send + 'static) {
        self.push(job, |jobs| &mut jobs.ready);
    }

    /// As [`Self::spawn`], for jobs that come in bursts. They begin a few at a time, so that a
    /// burst delays no deadline, connection or reply by much.
    pub(crate) fn spawn_in_backlog(&self, job: impl Future + Send + 'static) {
        self.push(job, |jobs| &mut jobs.backlog);
    }

    /// Runs `future` as a Tokio task of its own, from which [`spawn`] reaches this executor.
    pub(crate) fn spawn_task<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let executor = self.clone();
        let future = future.inspect(|_| drop(executor));
        self.0.runtime.handle().spawn(until_forked(CURRENT.scope(Arc::downgrade(&self.0), future)))
    }

    fn push(&self, future: impl Future + Send + 'static, queue: fn(&mut Jobs) -> &mut Queue) {
        let executor = self.clone();
        let future = Mutex::new(Some(future.map(|_| drop(executor)).boxed()));
        let job = Arc::new(Job { future, queued: true.into(), jobs: self.0.jobs.clone() });
        let mut jobs = self.0.jobs.lock();
        if !jobs.closed {
            jobs.unfinished.insert(job.key(), job.clone());
            queue(&mut jobs).push_back(job);
            wake_worker(jobs);
        }
    }
}

/// A forked child that goes on running the parent's runtime must not use the parent's connections.
fn until_forked<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let (process, mut future) = (Process::default(), Box::pin(future));
    poll_fn(move |cx| if process.is_forked() { Poll::Pending } else { future.as_mut().poll(cx) })
}

type Panic = dyn Any + Send;
type Queue = VecDeque<Arc<Job>>;

/// No future is polled or dropped while this is locked, since either may wake a job.
#[derive(Default)]
struct Jobs {
    unfinished: HashMap<usize, Arc<Job>>,
    ready: Queue,
    backlog: Queue,
    /// Present only while the worker has nothing to do.
    idle: Option<Waker>,
    closed: bool,
}

fn wake_worker(mut jobs: MutexGuard<'_, Jobs>) {
    let idle = jobs.idle.take();
    drop(jobs);
    if let Some(worker) = idle {
        worker.wake();
    }
}

struct Job {
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    queued: AtomicBool,
    jobs: Arc<Mutex<Jobs>>,
}

impl Job {
    fn key(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }

    /// A job that panics is dropped, as a task would be.
    fn run(self: Arc<Self>) -> Result<(), Box<Panic>> {
        self.queued.swap(false, SeqCst);
        let (waker, mut future) = (Waker::from(self.clone()), self.future.lock());
        let poll = || future.as_mut().map(|f| f.poll_unpin(&mut Context::from_waker(&waker)));
        let outcome = catch_unwind(AssertUnwindSafe(poll));
        if let Ok(Some(Poll::Ready(()))) | Err(_) = outcome {
            *future = None;
            let mut jobs = self.jobs.lock();
            jobs.unfinished.remove(&self.key());
            shrink(&mut jobs.unfinished);
        }
        outcome.map(drop)
    }
}

impl Wake for Job {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.queued.swap(true, SeqCst) {
            return;
        }
        let mut jobs = self.jobs.lock();
        if !jobs.closed {
            jobs.ready.push_back(self.clone());
            wake_worker(jobs);
        }
    }
}

/// The task's side. The jobs are dropped with it.
struct Worker(Arc<Mutex<Jobs>>);

impl Worker {
    async fn work(self, on_panic: impl Fn(&Panic)) {
        let mut round = Queue::new();
        loop {
            poll_fn(|cx| self.next_round(cx, &mut round)).await;
            while let Some(job) = round.pop_front() {
                if let Err(panic) = job.run() {
                    on_panic(&*panic);
                }
                consume_budget().await;
            }
            round.shrink_to(4 * BACKLOG_PER_ROUND);
        }
    }

    /// Fills the empty `round` with the jobs that are ready, and some of the backlog.
    fn next_round(&self, cx: &Context<'_>, round: &mut Queue) -> Poll<()> {
        let Jobs { ready, backlog, idle, .. } = &mut *self.0.lock();
        mem::swap(round, ready);
        round.extend(backlog.drain(..backlog.len().min(BACKLOG_PER_ROUND)));
        if round.is_empty() {
            *idle = Some(cx.waker().clone());
            backlog.shrink_to(4 * BACKLOG_PER_ROUND);
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let jobs = mem::replace(&mut *self.0.lock(), Jobs { closed: true, ..Jobs::default() });
        for job in jobs.unfinished.values() {
            *job.future.lock() = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::{
        runtime::{Handle, Runtime},
        sync::{mpsc, oneshot},
        task::yield_now,
    };

    use super::*;

    fn start() -> Executor {
        Executor::start(ClientRuntime::current().unwrap(), |_| {})
    }

    #[tokio::test]
    async fn backlog_neither_delays_a_busy_job_much_nor_starves() {
        let (executor, (ran, mut order)) = (start(), mpsc::unbounded_channel());
        for ran in std::iter::repeat_n(ran.clone(), 1000) {
            executor.spawn_in_backlog(async move { ran.send('b') });
        }
        executor.spawn(poll_fn(move |cx| {
            cx.waker().wake_by_ref();
            if ran.send('-').is_ok() { Poll::Pending } else { Poll::Ready(()) }
        }));
        for _ in 0..3 {
            assert_eq!(order.recv().await, Some('-'));
            for _ in 0..BACKLOG_PER_ROUND {
                assert_eq!(order.recv().await, Some('b'));
            }
        }
    }

    #[tokio::test]
    async fn task_ends_after_the_last_handle_and_the_last_job() {
        let (executor, (stop, stopped)) = (start(), oneshot::channel::<()>());
        let tasks = || Handle::current().metrics().num_alive_tasks();
        executor.spawn(stopped);
        drop(executor);
        yield_now().await;
        assert_eq!(tasks(), 1);
        drop(stop);
        yield_now().await;
        assert_eq!(tasks(), 0);
    }

    #[tokio::test]
    async fn job_that_panics_is_dropped_and_the_rest_go_on() {
        let (executor, (ran, mut order)) = (start(), mpsc::unbounded_channel());
        for fails in [true, false] {
            let ran = ran.clone();
            executor.spawn(async move {
                assert!(!fails);
                ran.send(())
            });
        }
        drop(ran);
        assert_eq!((order.recv().await, order.recv().await), (Some(()), None));
        assert!(executor.0.jobs.lock().unfinished.is_empty());
    }

    #[test]
    fn jobs_are_dropped_with_the_runtime() {
        let (runtime, kept) = (Runtime::new().unwrap(), Arc::new(()));
        let (executor, guard) = (runtime.block_on(async { start() }), kept.clone());
        executor.spawn(pending().map(|()| drop(guard)));
        drop(runtime);
        assert_eq!(Arc::strong_count(&kept), 1);
    }
}
