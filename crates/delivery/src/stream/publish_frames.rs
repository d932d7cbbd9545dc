//! Packs messages into the stream protocol's Publish frames.

use bytes::BufMut;
use postrider_event::Message;

use super::encode::{self, Dialect};
use crate::limits::envelope_bytes;

const PUBLISH_KEY: u16 = 2;
const PUBLISH_VERSION: u16 = 1;
/// A frame's count of messages follows its size, key, version and publisher.
const COUNT_OFFSET: usize = 9;
/// The broker decodes a frame only when it has all of it, so smaller ones flow better.
const PREFERRED_FRAME_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
struct Frame {
    publisher_id: u8,
    start: usize,
    messages: u32,
}

/// The frames for one connection. They are complete after each message.
pub(super) struct PublishFrames {
    bytes: Vec<u8>,
    dialect: Dialect,
    frame_max: usize,
    last: Option<Frame>,
}

impl PublishFrames {
    pub(super) fn new(dialect: Dialect, frame_max: usize) -> Self {
        Self {
            bytes: Vec::new(),
            dialect,
            frame_max: frame_max.min(PREFERRED_FRAME_BYTES),
            last: None,
        }
    }

    pub(super) fn add(&mut self, publisher_id: u8, publishing_id: u64, message: &Message) {
        let mut frame = match self.last {
            Some(last) if last.publisher_id == publisher_id && self.fits(last, message) => last,
            _ => self.begin_frame(publisher_id),
        };
        self.bytes.put_u64(publishing_id);
        let message_start = self.bytes.len();
        self.bytes.put_u32(0);
        encode::message(&mut self.bytes, message, self.dialect);
        frame.messages += 1;

        self.fill_in_size(message_start);
        self.fill_in_size(frame.start);
        self.fill_in(frame.start + COUNT_OFFSET, frame.messages);
        self.last = Some(frame);
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    fn fits(&self, frame: Frame, message: &Message) -> bool {
        let used = self.bytes.len() - frame.start;
        used + message.body.len() + envelope_bytes(message) <= self.frame_max
    }

    /// Writes a frame's header, with its size and count yet to be filled in.
    fn begin_frame(&mut self, publisher_id: u8) -> Frame {
        let start = self.bytes.len();
        self.bytes.put_u32(0);
        self.bytes.put_u16(PUBLISH_KEY);
        self.bytes.put_u16(PUBLISH_VERSION);
        self.bytes.put_u8(publisher_id);
        self.bytes.put_u32(0);
        Frame {
            publisher_id,
            start,
            messages: 0,
        }
    }

    /// Sets a size field to the number of bytes that follow it.
    fn fill_in_size(&mut self, at: usize) {
        let size = self.bytes.len() - at - size_of::<u32>();
        self.fill_in(at, size as u32);
    }

    fn fill_in(&mut self, at: usize, value: u32) {
        self.bytes[at..at + size_of::<u32>()].copy_from_slice(&value.to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use bytes::Buf;

    use super::*;
    use crate::test_messages::{full, plain};

    /// Each frame's publisher and publishing ids. Every size must be exact, and within the limit.
    fn decode(frames: PublishFrames) -> Vec<(u8, Vec<u64>)> {
        let mut rest = &frames.bytes[..];
        let mut decoded = Vec::new();
        while !rest.is_empty() {
            let size = rest.get_u32() as usize;
            assert!(size + size_of::<u32>() <= frames.frame_max);
            let mut frame = rest.copy_to_bytes(size);
            assert_eq!([frame.get_u16(), frame.get_u16()], [2, 1]);
            let publisher_id = frame.get_u8();
            let mut ids = Vec::new();
            for _ in 0..frame.get_u32() {
                ids.push(frame.get_u64());
                let message_size = frame.get_u32();
                frame.advance(message_size as usize);
            }
            assert!(frame.is_empty());
            decoded.push((publisher_id, ids));
        }
        decoded
    }

    #[test]
    fn neighbours_share_a_frame_only_if_they_share_a_publisher() {
        let mut frames = PublishFrames::new(Dialect::Current, 1 << 20);
        for (publisher_id, publishing_id) in [(0, 1), (0, 2), (7, 3), (0, 4)] {
            frames.add(publisher_id, publishing_id, &full());
        }
        let expected = [(0, vec![1, 2]), (7, vec![3]), (0, vec![4])];
        assert_eq!(decode(frames), expected);
    }

    #[test]
    fn a_message_that_would_overfill_a_frame_begins_the_next() {
        let mut message = plain("");
        message.body = vec![0; 4000].into();
        let mut frames = PublishFrames::new(Dialect::Current, 10_000);
        for publishing_id in 1..=3 {
            frames.add(0, publishing_id, &message);
        }
        assert_eq!(decode(frames), [(0, vec![1, 2]), (0, vec![3])]);
    }

    #[test]
    fn a_message_at_the_limit_that_is_judged_beforehand_fits_its_frame() {
        let message = full();
        for dialect in [Dialect::Current, Dialect::Before3_13] {
            let limit = message.body.len() + envelope_bytes(&message);
            let mut frames = PublishFrames::new(dialect, limit);
            frames.add(0, 1, &message);
            assert_eq!(decode(frames), [(0, vec![1])]);
        }
    }
}
