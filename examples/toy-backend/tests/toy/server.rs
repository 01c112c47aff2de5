//! How the suites start, kill and restart a toy server.

use std::{
    net::SocketAddr,
    sync::Mutex,
    thread::{self, JoinHandle},
};

use lock_testkit::Server;
use tokio::{net::TcpSocket, runtime::Builder, sync::oneshot};

pub(crate) const SECRET: &str = "sesame";

/// A server on a thread of its own, on a free port.
#[derive(Debug)]
pub(crate) struct ToyServer {
    /// Bound and never listening, so that nothing else gets the port while the server is down.
    reservation: TcpSocket,
    /// The thread ends when the sender is dropped.
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl ToyServer {
    pub(crate) fn start() -> Self {
        let reservation = bind(([127, 0, 0, 1], 0).into());
        let server = Self { reservation, running: Mutex::default() };
        server.launch();
        server
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.reservation.local_addr().unwrap()
    }
}

impl Server for ToyServer {
    fn url(&self) -> String {
        format!("toy://{}?secret={SECRET}", self.address())
    }

    fn kill(&self) {
        if let Some((alive, thread)) = self.running.lock().unwrap().take() {
            drop(alive);
            thread.join().unwrap();
        }
    }

    fn launch(&self) {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let listener = {
            let _context = runtime.enter();
            bind(self.address()).listen(1024).unwrap()
        };
        let (alive, killed) = oneshot::channel();
        let serve = async {
            tokio::select! {
                () = toy_backend::server::serve(listener, SECRET) => {}
                _ = killed => {}
            }
        };
        let thread = thread::spawn(move || runtime.block_on(serve));
        *self.running.lock().unwrap() = Some((alive, thread));
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    socket
}
