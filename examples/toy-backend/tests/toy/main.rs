//! The two suites that every driver must pass, each in a module of its own, and this crate's tests.

mod broken;
mod registered;
mod server;

mod conformance {
    use lock_testkit::Site;

    use crate::server::ToyServer;

    lock_testkit::conformance!(toy_backend::ToyLock, Site::on(ToyServer::start()));
}

mod faults {
    use crate::server::ToyServer;

    lock_testkit::faults!(toy_backend::ToyLock, server: ToyServer::start());
}
