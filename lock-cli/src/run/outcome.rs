use nix::sys::signal::Signal;

use super::signals;

pub(super) enum Outcome {
    Exit(u8),
    /// `lockctl` itself is to die of this signal, so that a calling script stops too.
    Interrupted(Signal),
}

impl Outcome {
    pub(super) fn exit_code(self) -> u8 {
        match self {
            Self::Exit(code) => code,
            Self::Interrupted(signal) => {
                signals::act_by_default(signal);
                128 + signal as u8
            }
        }
    }
}
