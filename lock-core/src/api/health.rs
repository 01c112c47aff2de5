/// The state of a client's connection, for a readiness probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Health {
    /// The client has not reached the server yet.
    Connecting,
    /// The server confirms the client's renewals.
    Connected,
    /// The server has confirmed nothing for a third of the TTL. The client keeps trying, and its
    /// guards run out unless it succeeds soon.
    Disconnected,
    /// The client was closed, or its runtime has shut down.
    Closed,
}
