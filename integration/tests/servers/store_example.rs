//! The example of a backend on `Store`, tested as an outsider would test theirs.

#[path = "../../../lock-redis/examples/store_backend.rs"]
#[expect(unreachable_pub)]
mod example;

use lock_testkit::{Backend, Server, Servers, Site};

use self::example::KvLock;

#[derive(Debug)]
struct KvServer(Servers);

impl KvServer {
    fn start() -> Self {
        Self(Servers::start(Backend::Redis))
    }
}

impl Server for KvServer {
    fn url(&self) -> String {
        format!("kv://{}", self.0.addresses()[0])
    }

    fn kill(&self) {
        self.0.kill(0);
    }

    fn launch(&self) {
        self.0.launch(0);
    }

    fn is_store(&self) -> bool {
        true
    }
}

mod conformance {
    use super::*;

    lock_testkit::conformance!(KvLock, Site::on(KvServer::start()));
    lock_testkit::services!(KvLock, Site::on(KvServer::start()));
}

mod faults {
    use super::*;

    lock_testkit::faults!(KvLock, server: KvServer::start());
}

mod long {
    use super::*;

    lock_testkit::tests!(KvLock, Site::on(KvServer::start()), conformance::exclusion:
        holder_and_waiter_outlive_two_ttls
    );
}
