use std::{env, ffi::OsString, time::Duration};

use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use lock_any::{Mode, Request, Schedule, Token};

/// flock for a fleet: run a command on one machine at a time
#[derive(Parser)]
#[command(name = "lockctl", version)]
pub(crate) struct Arguments {
    /// The server, such as redis://host, postgres://user@host/db or sqlite:///file
    #[arg(long, global = true, env = "LOCK_URL", hide_env_values = true)]
    pub(crate) url: Option<String>,
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Run a command while holding a lock
    #[command(args_override_self = true)]
    Run(Job),
    /// Run a command on a schedule; each time runs on one of the hosts that run this line
    #[command(args_override_self = true)]
    Cron(Cron),
    /// Show the runs of `cron` and `run --once` that are remembered
    Runs {
        /// The lock
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a lock for a time, print its token and exit
    Acquire {
        #[command(flatten)]
        claim: Claim,
        /// Keep the lock for this long, such as 20m
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        keep_for: Duration,
    },
    /// Keep a kept lock for longer; exits with 1 if that hold is over
    Extend {
        /// The lock
        name: String,
        /// The token that `acquire` printed, or that `run` gave its command
        #[arg(long, env = "LOCK_TOKEN")]
        token: Token,
        /// Keep the lock for at least this long from now
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        keep_for: Duration,
    },
    /// Print who holds a lock, and a line for each change
    Watch {
        /// The lock
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show who holds a lock, and who waits
    Status {
        /// The lock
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
        /// The lock
        name: String,
        /// The holder's token, as `status` shows it
        #[arg(long)]
        token: Token,
    },
    /// Try a lock, and report missing rights, latency, the granted TTL and unsafe server settings
    Doctor,
    /// Print a completion script for a shell
    Completions { shell: Shell },
    /// Print the manual page
    Man,
    #[command(name = "__launch", hide = true)]
    Launch {
        reports: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    #[command(name = "__supervise", hide = true)]
    Supervise {
        deadlines: i32,
        reports: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

/// Which lock to take, and how.
#[derive(Args)]
pub(crate) struct Claim {
    /// Fail at once if the lock is taken
    #[arg(short = 'n', long, aliases = ["nb", "nonblocking"])]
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
    /// Hold the lock alone, which is the default
    #[arg(
        short = 'x',
        short_alias = 'e',
        long,
        overrides_with = "shared",
        conflicts_with = "permits"
    )]
    exclusive: bool,
    /// Let up to N commands hold the lock together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    permits: Option<u32>,
    /// Text for `status` to show
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) note: Option<String>,
    /// Say on stderr how long it took to get the lock, or that it is taken
    #[arg(long)]
    pub(crate) verbose: bool,
    /// The lock
    #[arg(value_parser = name_to_take)]
    pub(crate) name: String,
}

#[derive(Args)]
pub(crate) struct Job {
    #[command(flatten)]
    pub(crate) claim: Claim,
    /// Hold the lock for at least this long, such as 30s, even if the command ends sooner
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) min_hold: Option<Duration>,
    /// Keep the lock until this long after it was granted, even after lockctl has exited
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) keep_for: Option<Duration>,
    /// Run the command once for this key; later calls run nothing, and exit as that run did
    #[arg(long, value_name = "KEY", value_parser = name_to_take, conflicts_with_all = OTHER_HOLDS)]
    pub(crate) once: Option<String>,
    /// With --once: allow this many further attempts after one that failed or was interrupted
    #[arg(long, value_name = "N", requires = "once")]
    pub(crate) retries: Option<u32>,
    /// With --once: remember the run for this long [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "once")]
    pub(crate) retention: Option<Duration>,
    /// Run under the hold that `lockctl acquire` printed this token for, and end the command with it
    #[arg(long, conflicts_with_all = OTHER_HOLDS, conflicts_with = "once")]
    pub(crate) token: Option<Token>,
    #[command(flatten)]
    flock: FlockOptions,
    #[command(flatten)]
    pub(crate) program: Program,
}

const OTHER_HOLDS: [&str; 4] = ["shared", "permits", "min_hold", "keep_for"];

#[derive(Args)]
pub(crate) struct Cron {
    /// Allow this many further attempts at a time whose run failed or was interrupted
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) retries: u32,
    /// Remember each run for this long [default: 1500 periods, from 10m to 30d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) retention: Option<Duration>,
    /// When to run, in quotes
    #[arg(value_parser = schedule)]
    pub(crate) schedule: Schedule,
    /// The lock
    #[arg(value_parser = name_to_take)]
    pub(crate) name: String,
    #[command(flatten)]
    pub(crate) program: Program,
}

/// What to run under the lock.
#[derive(Args)]
pub(crate) struct Program {
    /// End the command if it runs for longer than this; its status is then 124
    #[arg(long, value_name = "DURATION", value_parser = above_zero)]
    pub(crate) max_hold: Option<Duration>,
    /// Run this with $SHELL, in place of a command
    #[arg(
        short = 'c',
        long = "command",
        value_name = "SCRIPT",
        allow_hyphen_values = true,
        conflicts_with = "command"
    )]
    pub(crate) script: Option<OsString>,
    /// The command, which gets LOCK_NAME and LOCK_TOKEN; no shell is involved
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The options of `flock` that are about its file descriptor.
#[derive(Args)]
struct FlockOptions {
    /// The command never gets a descriptor, so this is always so.
    #[arg(short = 'o', long, hide = true)]
    close: bool,
    #[arg(short = 'u', long, hide = true)]
    unlock: bool,
    #[arg(short = 'F', long, hide = true)]
    no_fork: bool,
    #[arg(long, hide = true)]
    fcntl: bool,
}

impl Job {
    /// The program and its arguments, or why this line cannot be run.
    pub(crate) fn command(&self) -> Result<Vec<OsString>, &'static str> {
        if self.flock.unlock {
            Err(
                "--unlock has nothing to unlock, as the lock ends with the command; to take a lock away, use `lockctl release`",
            )
        } else if self.flock.no_fork {
            Err("--no-fork is not possible, as lockctl must stay to renew the lock")
        } else if self.flock.fcntl {
            Err("--fcntl is for files, and this lock is on a server")
        } else {
            self.program.command().ok_or(
                "no command is given; to hold a lock without one, as `flock` does with a descriptor, use `lockctl acquire`",
            )
        }
    }
}

impl Program {
    /// The program and its arguments, if there is one.
    pub(crate) fn command(&self) -> Option<Vec<OsString>> {
        let Some(script) = &self.script else {
            return Some(self.command.clone()).filter(|command| !command.is_empty());
        };
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        Some(vec![shell.unwrap_or("/bin/sh".into()), "-c".into(), script.clone()])
    }
}

impl Claim {
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.nonblock.then_some(Duration::ZERO).or(self.wait)
    }

    pub(crate) fn request(&self, timeout: Option<Duration>, keep_for: Option<Duration>) -> Request {
        let mode = match self.permits {
            Some(limit) => Mode::Permit { limit },
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        };
        let mut request = Request::new(&self.name).with_mode(mode);
        if let Some(timeout) = timeout {
            request = request.with_timeout(timeout);
        }
        if let Some(note) = &self.note {
            request = request.with_metadata(note);
        }
        if let Some(keep_for) = keep_for {
            request = request.with_keep_for(keep_for);
        }
        request
    }
}

/// A number alone is seconds, as in `flock`.
fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)
            .map_err(|_| "expected seconds, such as 5 or 0.5".to_owned()),
        Err(_) => duration(text),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    lock_any::parse_duration(text).map_err(|error| error.to_string())
}

fn schedule(text: &str) -> Result<Schedule, String> {
    text.parse().map_err(|error: lock_any::Error| crate::text::plain(&error.to_string()))
}

fn above_zero(text: &str) -> Result<Duration, String> {
    match duration(text) {
        Ok(Duration::ZERO) => Err("it would end the command as it starts".to_owned()),
        parsed => parsed,
    }
}

/// A line ending or a byte order mark that an env file has left on a name would make it another lock.
fn name_to_take(text: &str) -> Result<String, &'static str> {
    let is_invisible = |c: char| c.is_whitespace() || c == '\u{feff}';
    if text.starts_with(is_invisible) || text.ends_with(is_invisible) {
        return Err(
            "it starts or ends with white space, which would make it another name than the \
             same without; if it comes from a file, check that for CRLF line endings",
        );
    }
    Ok(text.to_owned())
}
