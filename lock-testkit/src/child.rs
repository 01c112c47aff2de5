//! A client in a process of its own, to be stopped, killed or raced. It is the test program itself,
//! told what to do line by line, and it ends when its input does.

use std::{env, fs, io, process::Command, time::Duration};

use lock_core::{DistributedLock, DistributedLockExt, Guard, LockAdmin, Request, Result};
use tokio::runtime::Runtime;

use crate::{Kit, Process, is_renewed, kit::connected};

const URL: &str = "LOCK_TEST_CHILD_URL";
/// How long the order `keep` keeps a name.
pub(crate) const KEEP: Duration = Duration::from_secs(5);

impl Kit {
    /// `wrapper` is a command that runs the child, or empty.
    pub(crate) fn child(&self, settings: &str, wrapper: &[&str]) -> Process {
        let program = env::current_exe().unwrap().into_os_string();
        let mut words = wrapper.iter().map(Into::into).chain([program]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(["--exact", &self.child_test, "--ignored", "--nocapture"]);
        let child = Process::converse(command.env(URL, self.url(settings)));
        child.expect("connected");
        child
    }

    /// A child whose wall clock is off by `offset`, such as `+1h`.
    pub(crate) fn child_with_clock(&self, settings: &str, offset: &str) -> Process {
        // faketime forks, and setpriv has its child die with it.
        let wrapper = [
            "faketime",
            "-m",
            "--exclude-monotonic",
            "-f",
            offset,
            "setpriv",
            "--pdeathsig",
            "KILL",
        ];
        let child = self.child(settings, &wrapper);
        // Killed, faketime would leave these behind, and fail when a later one gets its process id.
        for file in ["sem.faketime_sem", "faketime_shm"] {
            let _ = fs::remove_file(format!("/dev/shm/{file}_{}", child.id()));
        }
        child
    }
}

/// The child's side. Without the parent's environment there is nobody to serve.
pub fn serve<L: LockAdmin, F: Future<Output = Result<L>>>(connect: impl Fn(String) -> F) {
    let Ok(url) = env::var(URL) else { return };
    Runtime::new().unwrap().block_on(async {
        let client = connected(&url, connect).await;
        println!("connected");
        let mut guards = Vec::new();
        for line in io::stdin().lines() {
            obey(&client, &mut guards, &line.unwrap()).await.unwrap();
        }
        // As if it had been killed: nothing is released.
        std::process::exit(0);
    });
}

async fn obey(client: &dyn DistributedLock, guards: &mut Vec<Guard>, line: &str) -> Result<()> {
    let guard = match line.split_once(' ').unwrap_or((line, "")) {
        ("lock", name) => client.lock(name).await?,
        ("keep", name) => client.acquire(Request::new(name).with_keep_for(KEEP)).await?,
        ("share", name) => client.lock_shared(name).await?,
        ("permit", name) => client.permit(name, 2).await?,
        ("report", _) => {
            println!("held {}", guards.iter().all(Guard::is_held));
            return Ok(());
        }
        ("renew", _) => {
            futures_util::future::join_all(guards.iter().map(is_renewed)).await;
            println!("renewed");
            return Ok(());
        }
        ("release", _) => {
            for guard in guards.drain(..) {
                guard.release().await?;
            }
            println!("released");
            return Ok(());
        }
        ("count", file) => {
            for _ in 0..25 {
                let guard = client.lock("counter").await?;
                let count: u32 = fs::read_to_string(file).unwrap().parse().unwrap();
                fs::write(file, (count + 1).to_string()).unwrap();
                guard.release().await?;
            }
            println!("counted");
            return Ok(());
        }
        _ => panic!("unknown order {line:?}"),
    };
    println!("granted {}", guard.token());
    guards.push(guard);
    Ok(())
}
