use std::{ffi::OsString, time::Duration};

use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use lock_any::{Mode, Request, Token};

const EXIT_STATUS: &str = "\
Exit status:
  the command's own, or 128 plus the signal that ended it
  2    bad usage            69   server unreachable    70   other error
  75   lock busy (see -E)   76   lock lost             77   permission denied
  126  cannot run command   127  command not found";

/// flock for a fleet: run a command on one machine at a time
#[derive(Parser)]
#[command(name = "lockctl", version, after_help = EXIT_STATUS)]
pub(crate) struct Arguments {
    /// The server: zk://, redis://, redis+sentinel://, redis+cluster:// or etcd://
    #[arg(long, global = true, env = "LOCK_URL", hide_env_values = true)]
    pub(crate) url: Option<String>,
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Run a command while holding a lock
    #[command(after_help = EXIT_STATUS)]
    Run(Job),
    /// Show who holds a lock, and how many wait
    Status {
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the locks that are held or waited for
    List {
        /// Only names that start with this
        #[arg(default_value = "", hide_default_value = true)]
        prefix: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a lock away from its holder; exits with 1 if the token holds nothing
    Release {
        name: String,
        /// The holder's token, as `status` shows it
        #[arg(long)]
        token: Token,
    },
    /// Try a lock, and report latency, the granted TTL and unsafe server settings
    Doctor,
    /// Print a completion script for a shell
    Completions { shell: Shell },
    #[command(name = "__launch", hide = true)]
    Launch {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    #[command(name = "__supervise", hide = true)]
    Supervise {
        #[arg(value_parser = clap::value_parser!(i32).range(2..))]
        group: i32,
    },
}

#[derive(Args)]
pub(crate) struct Job {
    /// Fail at once if the lock is taken
    #[arg(short = 'n', long, alias = "nb")]
    nonblock: bool,
    /// Fail if the lock is still taken after this long
    #[arg(short = 'w', long, alias = "timeout", value_name = "SECONDS", value_parser = seconds)]
    wait: Option<Duration>,
    /// The exit status for a lock that is taken
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = 75)]
    pub(crate) conflict_exit_code: u8,
    /// Hold the lock together with other shared holders
    #[arg(short = 's', long, conflicts_with = "permits")]
    shared: bool,
    /// Let up to N commands hold the lock together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    permits: Option<u32>,
    /// Text for `status` to show
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    note: Option<String>,
    /// Hold the lock for at least this long, such as 30s, even if the command ends sooner
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(crate) min_hold: Option<Duration>,
    /// The lock
    pub(crate) name: String,
    /// The command, which gets LOCK_NAME and LOCK_TOKEN; no shell is involved
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<OsString>,
}

impl Job {
    pub(crate) fn request(&self) -> Request {
        let mode = match self.permits {
            Some(limit) => Mode::Permit { limit },
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        };
        let mut request = Request::new(&self.name).with_mode(mode);
        if let Some(timeout) = self.nonblock.then_some(Duration::ZERO).or(self.wait) {
            request = request.with_timeout(timeout);
        }
        self.note.iter().fold(request, Request::with_metadata)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    number
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or("expected seconds, such as 5 or 0.5")
}
