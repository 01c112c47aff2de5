use std::{
    fmt,
    net::{TcpListener, UdpSocket},
};

/// A free TCP port on 127.0.0.1, which no other test takes while this lives.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the reservation, across processes too.
    _reservation: UdpSocket,
}

impl Port {
    /// Picks one below the range for outgoing connections, so it stays free while a server restarts.
    pub fn reserve() -> Self {
        let reserve = |number| {
            let _reservation = UdpSocket::bind(("127.0.0.1", number)).ok()?;
            TcpListener::bind(("127.0.0.1", number)).ok().map(|_| Self { number, _reservation })
        };
        (0..1000).find_map(|_| reserve(fastrand::u16(10_000..26_000))).expect("no free port")
    }

    /// As `127.0.0.1:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{self}")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
