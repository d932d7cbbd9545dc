//! Decides how far the slot may be acknowledged.
//!
//! A standby can have its copy of the slot moved before it has the checkpoint that was saved first. If it
//! were promoted then, it would show a hole that isn't one. So where standbys synchronise the slot, an
//! acknowledgement waits until they have the save that allows it.

use std::collections::VecDeque;

use postrider_event::Lsn;

use crate::database::Standbys;

/// While a standby lags this many probes behind, further ones are left out. That only delays their saves'
/// acknowledgement.
const REMEMBERED: usize = 64;

struct AwaitingStandbys {
    saved: Lsn,
    /// A WAL location that is past the save.
    written_by: Lsn,
}

pub(crate) struct Acknowledger {
    saved: Lsn,
    /// It is assumed until the first probe shows otherwise.
    has_standbys: bool,
    waiting: VecDeque<AwaitingStandbys>,
    allowed: Lsn,
    sent: Lsn,
}

impl Acknowledger {
    pub(crate) fn new(saved: Lsn) -> Self {
        Self {
            saved,
            has_standbys: true,
            waiting: VecDeque::new(),
            allowed: Lsn(0),
            sent: Lsn(0),
        }
    }

    pub(crate) fn saved(&mut self, lsn: Lsn) {
        self.saved = self.saved.max(lsn);
        if !self.has_standbys {
            self.allowed = self.saved;
        }
    }

    /// Takes the standbys' progress, as read since the last save.
    pub(crate) fn probed(&mut self, standbys: Option<Standbys>) {
        self.has_standbys = standbys.is_some();
        let Some(Standbys {
            end_of_wal,
            replicated,
        }) = standbys
        else {
            self.waiting.clear();
            self.allowed = self.saved;
            return;
        };
        if self.waiting.len() < REMEMBERED {
            self.waiting.push_back(AwaitingStandbys {
                saved: self.saved,
                written_by: end_of_wal,
            });
        }
        while let Some(save) = self
            .waiting
            .pop_front_if(|save| save.written_by <= replicated)
        {
            self.allowed = save.saved;
        }
    }

    /// The next acknowledgement, if it is news.
    pub(crate) fn poll(&mut self) -> Option<Lsn> {
        if self.allowed <= self.sent {
            return None;
        }
        self.sent = self.allowed;
        Some(self.sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standbys(end_of_wal: u64, replicated: u64) -> Option<Standbys> {
        Some(Standbys {
            end_of_wal: Lsn(end_of_wal),
            replicated: Lsn(replicated),
        })
    }

    #[test]
    fn an_acknowledgement_waits_until_standbys_have_its_save() {
        let mut acknowledger = Acknowledger::new(Lsn(0));
        acknowledger.saved(Lsn(100));
        acknowledger.probed(standbys(120, 110));
        acknowledger.saved(Lsn(200));
        assert_eq!(acknowledger.poll(), None);
        acknowledger.probed(standbys(220, 210));
        assert_eq!(acknowledger.poll(), Some(Lsn(100)));
    }

    #[test]
    fn without_standbys_each_save_is_acknowledged_once() {
        let mut acknowledger = Acknowledger::new(Lsn(100));
        acknowledger.probed(None);
        assert_eq!(acknowledger.poll(), Some(Lsn(100)));
        acknowledger.saved(Lsn(300));
        assert_eq!(
            [acknowledger.poll(), acknowledger.poll()],
            [Some(Lsn(300)), None]
        );
    }
}
