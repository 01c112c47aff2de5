//! One Tokio task that runs a client's many small jobs.
//!
//! A request passes from its caller to a courier, a batch and a connection, and its reply comes
//! back the same way. With a task for each, Tokio would wake a second thread on every trip, which
//! takes longer than the jobs do. `FuturesUnordered` has the same effect, since a job that wakes
//! another wakes the running task, and it cannot put one job before another.

use std::{
    collections::{HashMap, VecDeque},
    future::poll_fn,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, MutexGuard};
use tokio::{runtime::Handle, task::coop::consume_budget};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::shrink;
use crate::{Error, ErrorKind, Result};

const BACKLOG_PER_ROUND: usize = 64;

/// Clones are the same crew. It ends once they have been dropped and its jobs are done, or else
/// with its runtime.
#[derive(Clone)]
pub struct Crew(Arc<Inner>);

struct Inner {
    runtime: Handle,
    board: Arc<Mutex<Board>>,
    _task: AbortOnDropHandle<()>,
}

impl Crew {
    pub(crate) fn start() -> Result<Self> {
        let (runtime, board) = (current_runtime()?, Arc::<Mutex<Board>>::default());
        let task = runtime.spawn(Worker(board.clone()).work());
        Ok(Self(Arc::new(Inner { runtime, board, _task: AbortOnDropHandle::new(task) })))
    }

    /// Jobs run in the order in which they become ready. Each must come to an end by itself.
    pub(crate) fn spawn(&self, job: impl Future + Send + 'static) {
        self.post(job, |board| &mut board.ready);
    }

    /// As [`Self::spawn`], for jobs that come in bursts. They begin a few at a time, so that a
    /// burst delays no deadline, dial or reply by much.
    pub(crate) fn spawn_behind(&self, job: impl Future + Send + 'static) {
        self.post(job, |board| &mut board.backlog);
    }

    /// Runs a connection's job, until its link is severed.
    pub fn serve(&self, severed: &CancellationToken, job: impl Future + Send + 'static) {
        self.spawn(severed.clone().run_until_cancelled_owned(job));
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    fn post(&self, future: impl Future + Send + 'static, queue: fn(&mut Board) -> &mut Queue) {
        let crew = self.clone();
        let future = Mutex::new(Some(future.map(|_| drop(crew)).boxed()));
        let job = Arc::new(Job { future, queued: true.into(), board: self.0.board.clone() });
        let mut board = self.0.board.lock();
        if !board.closed {
            board.jobs.insert(job.key(), job.clone());
            queue(&mut board).push_back(job);
            rouse(board);
        }
    }
}

type Queue = VecDeque<Arc<Job>>;

/// No future is polled or dropped while this is locked, since either may wake a job.
#[derive(Default)]
struct Board {
    /// All that are unfinished.
    jobs: HashMap<usize, Arc<Job>>,
    ready: Queue,
    backlog: Queue,
    /// Present only while the worker has nothing to do.
    idle: Option<Waker>,
    closed: bool,
}

fn rouse(mut board: MutexGuard<'_, Board>) {
    let idle = board.idle.take();
    drop(board);
    idle.into_iter().for_each(Waker::wake);
}

struct Job {
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    queued: AtomicBool,
    board: Arc<Mutex<Board>>,
}

impl Job {
    fn key(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }

    /// A job that panics is dropped, as a task would be.
    fn run(self: Arc<Self>) {
        self.queued.swap(false, SeqCst);
        let (waker, mut future) = (Waker::from(self.clone()), self.future.lock());
        let poll = || future.as_mut().map(|f| f.poll_unpin(&mut Context::from_waker(&waker)));
        if let Ok(Some(Poll::Ready(()))) | Err(_) = catch_unwind(AssertUnwindSafe(poll)) {
            *future = None;
            let mut board = self.board.lock();
            board.jobs.remove(&self.key());
            shrink(&mut board.jobs);
        }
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
        let mut board = self.board.lock();
        if !board.closed {
            board.ready.push_back(self.clone());
            rouse(board);
        }
    }
}

/// The task's side. The jobs are dropped with it.
struct Worker(Arc<Mutex<Board>>);

impl Worker {
    async fn work(self) {
        let mut round = Queue::new();
        loop {
            poll_fn(|cx| self.next_round(cx, &mut round)).await;
            while let Some(job) = round.pop_front() {
                job.run();
                consume_budget().await;
            }
            round.shrink_to(4 * BACKLOG_PER_ROUND);
        }
    }

    /// Fills the empty `round` with the jobs that are ready, and some of the backlog.
    fn next_round(&self, cx: &Context<'_>, round: &mut Queue) -> Poll<()> {
        let Board { ready, backlog, idle, .. } = &mut *self.0.lock();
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
        let board = mem::replace(&mut *self.0.lock(), Board { closed: true, ..Board::default() });
        board.jobs.values().for_each(|job| *job.future.lock() = None);
    }
}

pub(crate) fn current_runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| {
        let message = "a lock client needs a Tokio runtime; without one, use lock_any::blocking";
        Error::new(ErrorKind::Other, message)
    })
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::{runtime::Runtime, sync::mpsc, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn backlog_neither_delays_a_busy_job_much_nor_starves() {
        let (crew, (ran, mut order)) = (Crew::start().unwrap(), mpsc::unbounded_channel());
        for ran in std::iter::repeat_n(ran.clone(), 1000) {
            crew.spawn_behind(async move { ran.send('b') });
        }
        crew.spawn(poll_fn(move |cx| {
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
        let (crew, severed) = (Crew::start().unwrap(), CancellationToken::new());
        let tasks = || Handle::current().metrics().num_alive_tasks();
        crew.serve(&severed, pending::<()>());
        drop(crew);
        yield_now().await;
        assert_eq!(tasks(), 1);
        severed.cancel();
        yield_now().await;
        assert_eq!(tasks(), 0);
    }

    #[tokio::test]
    async fn job_that_panics_is_dropped_and_the_rest_go_on() {
        let (crew, (ran, mut order)) = (Crew::start().unwrap(), mpsc::unbounded_channel());
        for fails in [true, false] {
            let ran = ran.clone();
            crew.spawn(async move {
                assert!(!fails);
                ran.send(())
            });
        }
        drop(ran);
        assert_eq!((order.recv().await, order.recv().await), (Some(()), None));
        assert!(crew.0.board.lock().jobs.is_empty());
    }

    #[test]
    fn jobs_are_dropped_with_the_runtime() {
        let (runtime, dropped) = (Runtime::new().unwrap(), CancellationToken::new());
        let (crew, guard) =
            (runtime.block_on(async { Crew::start() }).unwrap(), dropped.clone().drop_guard());
        crew.spawn(pending().map(|()| drop(guard)));
        drop(runtime);
        assert!(dropped.is_cancelled());
    }
}
