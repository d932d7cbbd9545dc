//! The states of a running relay.

/// The relay's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// It has not reached both servers yet.
    #[default]
    Starting,
    /// It holds the slot, and events flow.
    Streaming,
    /// Another relay holds the slot.
    Standby,
    /// Something pushes back.
    Blocked,
    /// It has lost a server.
    Reconnecting,
    /// It sends nothing until a person acts.
    Halted,
}

impl State {
    /// Every state.
    pub const ALL: [Self; 6] = [
        Self::Starting,
        Self::Streaming,
        Self::Standby,
        Self::Blocked,
        Self::Reconnecting,
        Self::Halted,
    ];

    /// The name that users see.
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Streaming => "streaming",
            Self::Standby => "standby",
            Self::Blocked => "blocked",
            Self::Reconnecting => "reconnecting",
            Self::Halted => "halted",
        }
    }
}
