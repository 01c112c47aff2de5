//! Servers that last as long as the test process.

use std::{
    collections::HashMap,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::{Arc, LazyLock, OnceLock},
};

use parking_lot::Mutex;

use super::{Backend, Servers};
use crate::Process;

/// Nothing in a `static` is ever dropped. So this waits until the test process has ended, however it
/// does, and then stops the servers and removes their folder. Its arguments are the folder, and a
/// signal and a process id for each server.
const CLEAN_UP: &str = r#"
    read -r _
    folder=$1; shift
    while [ $# -gt 0 ]; do kill "-$1" "$2"; shift 2; done
    sleep 1; rm -rf "$folder"
"#;

struct Shared {
    servers: Arc<Servers>,
    _cleaner: Process,
}

impl Servers {
    /// Starts them for the first caller. Different backends can start at the same time.
    pub(crate) fn shared(backend: Backend) -> Arc<Self> {
        static RUNNING: LazyLock<Mutex<HashMap<Backend, Arc<OnceLock<Shared>>>>> =
            LazyLock::new(Mutex::default);
        let shared = RUNNING.lock().entry(backend).or_default().clone();
        let start = || {
            let servers = Arc::new(Self::start(backend));
            Shared { _cleaner: servers.start_cleaner(), servers }
        };
        shared.get_or_init(start).servers.clone()
    }

    fn start_cleaner(&self) -> Process {
        let mut sh = Command::new("sh");
        sh.args(["-c", CLEAN_UP, "sh"]).arg(self.folder.path());
        for (index, member) in self.members.iter().enumerate() {
            if let Some(process) = &*member.process.lock() {
                let signal = self.recipe().kill_signal(self, index) as i32;
                sh.args([signal.to_string(), process.id().to_string()]);
            }
        }
        // In a group of its own, so that it outlives a Ctrl-C.
        sh.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Process::start(&mut sh)
    }
}
