use std::{fmt, net::UdpSocket};

use tokio::net::TcpSocket;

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
        // The probe does not listen. A process that another thread is starting has a copy of it
        // until `exec`, and a listener would keep the port taken for that long.
        let probe = TcpSocket::new_v4().ok()?;
        probe.set_reuseaddr(true).ok()?;
        probe.bind(([127, 0, 0, 1], number).into()).ok()?;
        Some(Self { number, _reservation })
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

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, process::Command, thread};

    use super::*;

    #[test]
    fn port_with_a_listener_is_not_taken() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(Port::take(listener.local_addr().unwrap().port()).is_none());
    }

    #[test]
    fn reserved_port_can_be_bound_while_processes_are_being_started() {
        let starting = thread::spawn(|| {
            for _ in 0..300 {
                Command::new("true").status().unwrap();
            }
        });
        while !starting.is_finished() {
            TcpListener::bind(Port::reserve().address()).unwrap();
        }
        starting.join().unwrap();
    }
}
