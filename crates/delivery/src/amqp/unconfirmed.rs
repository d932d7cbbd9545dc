//! The messages in flight on one channel, by delivery tag.

use std::collections::VecDeque;

use postrider_event::{Message, Publish};

pub(super) struct InFlight {
    pub publish: Publish,
    /// Whether the broker has returned it. Its confirm follows all the same.
    pub is_returned: bool,
}

#[derive(Default)]
pub(super) struct Unconfirmed {
    /// One slot for each tag. An answered message leaves a gap until all before it are answered.
    slots: VecDeque<Option<InFlight>>,
    /// How many tags come before the first slot's.
    tags_before: u64,
    /// The tag of the last message that was returned. Returns come in publishing order.
    last_returned: u64,
}

impl Unconfirmed {
    pub(super) fn push(&mut self, publish: Publish) {
        self.slots.push_back(Some(InFlight {
            publish,
            is_returned: false,
        }));
    }

    /// Takes back the newest message, whose tag the next one then gets.
    pub(super) fn pop_newest(&mut self) -> Option<Publish> {
        let newest = self.slots.pop_back()??;
        Some(newest.publish)
    }

    /// How many tags there are from the oldest unanswered one on.
    pub(super) fn span(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn oldest(&self) -> Option<&Publish> {
        let oldest = self.slots.front()?.as_ref()?;
        Some(&oldest.publish)
    }

    /// Takes out the message with this tag or, with AMQP's `multiple`, all messages up to it.
    pub(super) fn answer(&mut self, tag: u64, multiple: bool, mut take: impl FnMut(InFlight)) {
        // In AMQP, tag 0 stands for the newest message.
        let end = match tag {
            0 => self.slots.len(),
            _ => self.slots_up_to(tag),
        };
        let start = if multiple { 0 } else { end.saturating_sub(1) };
        for slot in self.slots.range_mut(start..end) {
            if let Some(answered) = slot.take() {
                take(answered);
            }
        }
        while let Some(None) = self.slots.front() {
            self.slots.pop_front();
            self.tags_before += 1;
        }
    }

    /// Marks the first message that fits and is newer than the last returned one, if there is one.
    pub(super) fn mark_returned(&mut self, is_this: impl Fn(&Message) -> bool) -> bool {
        for index in self.slots_up_to(self.last_returned)..self.slots.len() {
            if let Some(in_flight) = &mut self.slots[index]
                && is_this(&in_flight.publish.message)
            {
                in_flight.is_returned = true;
                self.last_returned = self.tags_before + index as u64 + 1;
                return true;
            }
        }
        false
    }

    /// Gives up on the channel, and returns its unanswered messages in order. Tags start again.
    pub(super) fn take_all(&mut self) -> Vec<Publish> {
        let unanswered = std::mem::take(self).slots.into_iter().flatten();
        unanswered.map(|in_flight| in_flight.publish).collect()
    }

    fn slots_up_to(&self, tag: u64) -> usize {
        let count = tag.saturating_sub(self.tags_before) as usize;
        count.min(self.slots.len())
    }
}
