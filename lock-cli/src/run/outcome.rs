use nix::sys::signal::Signal;

use super::signals;

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Exit(u8),
    /// `lockctl` itself is to die of this signal, so that a calling script stops too.
    Interrupted(Signal),
}

impl Outcome {
    /// As a shell reports it.
    pub(super) fn status(self) -> u8 {
        match self {
            Self::Exit(code) => code,
            Self::Interrupted(signal) => 128 + signal as u8,
        }
    }

    pub(super) fn exit_code(self) -> u8 {
        if let Self::Interrupted(signal) = self {
            signals::act_by_default(signal);
        }
        self.status()
    }
}
