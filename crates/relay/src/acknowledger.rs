//! Decides how far the slot may be acknowledged.
//!
//! A standby can have its copy of the slot moved before it has the checkpoint that was saved first.
//! Promoted then, it would show a hole that isn't one. So where standbys synchronise the slot, an
//! acknowledgement waits until they have the save that allows it.

use std::collections::VecDeque;

use postrider_event::Lsn;

const REMEMBERED: usize = 64;

pub(crate) struct Acknowledger {
    saved: Lsn,
    has_standbys: bool,
    /// Saved positions, each with a WAL location that is past its save.
    waiting: VecDeque<(Lsn, Lsn)>,
}

impl Acknowledger {
    /// Acknowledges nothing until the first probe.
    pub(crate) fn new(saved: Lsn) -> Self {
        Self {
            saved,
            has_standbys: true,
            waiting: VecDeque::new(),
        }
    }

    pub(crate) fn saved(&mut self, lsn: Lsn) -> Option<Lsn> {
        self.saved = lsn;
        (!self.has_standbys).then_some(lsn)
    }

    /// Takes the end of the WAL and the standbys' progress, as read since the last save.
    pub(crate) fn probed(&mut self, standbys: Option<(Lsn, Lsn)>) -> Option<Lsn> {
        self.has_standbys = standbys.is_some();
        let Some((end_of_wal, replicated)) = standbys else {
            return Some(self.saved);
        };
        if self.waiting.len() < REMEMBERED {
            self.waiting.push_back((self.saved, end_of_wal));
        }
        std::iter::from_fn(|| {
            self.waiting
                .pop_front_if(|(_, past_save)| *past_save <= replicated)
        })
        .last()
        .map(|(saved, _)| saved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acknowledgement_waits_until_standbys_have_its_save() {
        let mut acknowledger = Acknowledger::new(Lsn(0));
        assert_eq!(acknowledger.saved(Lsn(100)), None);
        assert_eq!(acknowledger.probed(Some((Lsn(120), Lsn(110)))), None);
        assert_eq!(acknowledger.saved(Lsn(200)), None);
        assert_eq!(
            acknowledger.probed(Some((Lsn(220), Lsn(210)))),
            Some(Lsn(100))
        );
        assert_eq!(acknowledger.probed(None), Some(Lsn(200)));
        assert_eq!(acknowledger.saved(Lsn(300)), Some(Lsn(300)));
    }
}
