//! Cuts the socket's bytes into the protocol's frames, and keeps unwanted large ones out of memory.
//!
//! Any role can write a message of a gigabyte, or such a row in another table of the publication. So
//! a large frame is judged by its first bytes, and an unwanted one is thrown away as it arrives.

use bytes::{Buf, Bytes, BytesMut};
use postrider_event::{Fault, FaultKind, Result};

use crate::{decoder::LargeRow, emitted, pgoutput};

/// The tag of the frames that carry the stream, in both directions.
pub(super) const COPY_DATA: u8 = b'd';

/// The usual size of the buffer.
pub(super) const BUFFER_BYTES: usize = 256 << 10;
/// A frame that is larger than this is not read before it is known to be wanted.
pub(super) const LARGE_FRAME: usize = 4 << 20;
/// A frame's tag and length.
const HEADER_BYTES: usize = 5;
/// Where pgoutput's own bytes start in a CopyData frame that holds XLogData.
const PGOUTPUT_OFFSET: usize = HEADER_BYTES + 25;

/// What comes next in the stream.
pub(super) enum Next {
    /// A whole frame.
    Frame { tag: u8, body: Bytes },
    /// A large insert into this table. Nothing follows until [`Frames::decide`] is called.
    LargeInsert { table: u32 },
    /// An insert or a transactional message that is thrown away, and still takes a position.
    Skipped,
    /// Nothing, until more bytes or a decision arrive.
    Pending,
}

/// Whether the large insert at the front of the buffer is wanted.
#[derive(Clone, Copy)]
enum Decision {
    NotAsked,
    Awaited,
    Made(LargeRow),
}

/// What to do with the large frame at the front of the buffer.
enum Treatment {
    Read,
    Wait,
    Ask {
        table: u32,
    },
    /// Throw it away, but give it its position.
    Skip,
    /// Throw it away. It takes no position.
    Discard,
}

/// The bytes that have arrived and are not yet part of a frame that was taken.
pub(super) struct Frames {
    buffer: BytesMut,
    /// How much is still to come of a frame that is being thrown away.
    bytes_to_discard: usize,
    decision: Decision,
}

impl Frames {
    pub(super) fn new() -> Self {
        Self {
            buffer: BytesMut::with_capacity(BUFFER_BYTES),
            bytes_to_discard: 0,
            decision: Decision::NotAsked,
        }
    }

    /// The buffer to read into. It has room whenever [`Self::next`] has returned [`Next::Pending`].
    pub(super) fn buffer(&mut self) -> &mut BytesMut {
        &mut self.buffer
    }

    /// Answers a [`Next::LargeInsert`].
    pub(super) fn decide(&mut self, answer: LargeRow) {
        self.decision = Decision::Made(answer);
    }

    pub(super) fn next(&mut self) -> Result<Next> {
        loop {
            let discarded = self.bytes_to_discard.min(self.buffer.len());
            self.buffer.advance(discarded);
            self.bytes_to_discard -= discarded;

            let Some(&[tag, ref length @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() else {
                self.make_room(0);
                return Ok(Next::Pending);
            };
            // The length counts itself, but not the tag.
            let size = 1 + u32::from_be_bytes(*length) as usize;
            if size < HEADER_BYTES {
                let what = "Postgres sent a frame with an impossible length";
                return Err(Fault::new(FaultKind::Unknown, what));
            }

            if tag == COPY_DATA && size > LARGE_FRAME {
                match self.treatment(size) {
                    Treatment::Read => {}
                    Treatment::Wait => {
                        self.make_room(0);
                        return Ok(Next::Pending);
                    }
                    Treatment::Ask { table } => {
                        self.decision = Decision::Awaited;
                        return Ok(Next::LargeInsert { table });
                    }
                    Treatment::Skip => {
                        self.decision = Decision::NotAsked;
                        self.bytes_to_discard = size;
                        return Ok(Next::Skipped);
                    }
                    Treatment::Discard => {
                        self.bytes_to_discard = size;
                        continue;
                    }
                }
            }

            if self.buffer.len() < size {
                self.make_room(size - self.buffer.len());
                return Ok(Next::Pending);
            }
            self.decision = Decision::NotAsked;
            let body = self.take_body(size);
            return Ok(Next::Frame { tag, body });
        }
    }

    fn treatment(&self, size: usize) -> Treatment {
        // An insert starts with its table's oid, and a message with its flags.
        let start = self.buffer.get(PGOUTPUT_OFFSET..).unwrap_or_default();
        let Some(&[tag, ref first_bytes @ ..]) = start.first_chunk::<5>() else {
            return Treatment::Wait;
        };
        match tag {
            pgoutput::MESSAGE if size > emitted::LARGEST => {
                if pgoutput::is_transactional(first_bytes[0]) {
                    Treatment::Skip
                } else {
                    Treatment::Discard
                }
            }
            pgoutput::INSERT => match self.decision {
                Decision::NotAsked => Treatment::Ask {
                    table: u32::from_be_bytes(*first_bytes),
                },
                Decision::Awaited => Treatment::Wait,
                Decision::Made(LargeRow::Read) => Treatment::Read,
                Decision::Made(LargeRow::Skip) => Treatment::Skip,
            },
            _ if pgoutput::carries_no_event(tag) => Treatment::Discard,
            _ => Treatment::Read,
        }
    }

    /// Removes the whole frame at the front of the buffer, and returns it without its header.
    fn take_body(&mut self, size: usize) -> Bytes {
        let pgoutput_tag = self.buffer[..size].get(PGOUTPUT_OFFSET).copied();
        if matches!(pgoutput_tag, Some(pgoutput::BEGIN | pgoutput::COMMIT)) {
            // The decoder keeps no part of these, so they can share the buffer's memory.
            self.buffer.split_to(size).freeze().slice(HEADER_BYTES..)
        } else if size < BUFFER_BYTES {
            // A slice would keep the whole buffer alive for as long as one small row waits.
            let copy = Bytes::copy_from_slice(&self.buffer[HEADER_BYTES..size]);
            self.buffer.advance(size);
            copy
        } else {
            // The buffer has grown for this frame, so the frame keeps it and the rest moves out.
            let rest = BytesMut::from(&self.buffer[size..]);
            let grown = std::mem::replace(&mut self.buffer, rest);
            grown.freeze().slice(HEADER_BYTES..size)
        }
    }

    /// Makes room for the next read, given how many bytes of a wanted frame are `missing`.
    fn make_room(&mut self, missing: usize) {
        // Any more room than a long frame needs would make the buffer double in size.
        let is_inside_long_frame = missing > 0 && self.buffer.len() >= BUFFER_BYTES;
        if is_inside_long_frame {
            self.buffer.reserve(missing);
        } else {
            self.buffer.reserve(missing.max(BUFFER_BYTES / 2));
        }
    }
}
