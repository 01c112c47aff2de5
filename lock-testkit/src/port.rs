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
        (0..1000).find_map(|_| Self::take(fastrand::u16(10_000..26_000))).expect("no free port")
    }

    /// A port, and the one 10,000 above it. Before Redis 7, a Cluster's bus can be nowhere else.
    pub(crate) fn reserve_with_bus() -> (Self, Self) {
        let pair = |number| Some((Self::take(number)?, Self::take(number + 10_000)?));
        (0..1000).find_map(|_| pair(fastrand::u16(10_000..16_000))).expect("no free port")
    }

    fn take(number: u16) -> Option<Self> {
        let _reservation = UdpSocket::bind(("127.0.0.1", number)).ok()?;
        TcpListener::bind(("127.0.0.1", number)).ok().map(|_| Self { number, _reservation })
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
