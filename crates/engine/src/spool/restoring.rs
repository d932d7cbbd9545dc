//! Rebuilds the lines from the chunks that earlier leaders stored.

use postrider_event::{Cause, ChunkOutline, places};

use super::{
    Spool,
    key_set::KeySet,
    line::{Line, Members},
};
use crate::{
    lanes::{Lane, Lanes},
    limits::Time,
    usage::Usage,
};

impl Spool {
    /// Takes the next stored chunk, by line and number.
    pub(crate) fn restore(&mut self, chunk: &ChunkOutline, lanes: &Lanes) {
        let number = chunk.id.line;
        if !self.lines.contains_key(&number) {
            self.restore_line(chunk);
        }
        let line = self.line_mut(number);
        line.end = chunk.id.number + 1;
        line.saved_end = line.end;
        line.stored += Usage {
            messages: chunk.keys.len(),
            bytes: chunk.bytes as usize,
        };
        line.largest_chunk = line.largest_chunk.max(chunk.bytes as usize);
        self.bytes += chunk.bytes;
        for (route, mask) in &chunk.routes {
            let route = lanes.routes.successor(route);
            let route = route.unwrap_or(&lanes.routes.unmatched);
            if mask & chunk.pending != 0 {
                let line = self.line_mut(number);
                let group = lanes.routes.group_of(route);
                if *line.first_group.get_or_insert(group) != group {
                    // Its routes have come apart, so that some of them may be free to go.
                    line.sorting.due = Some(Time::ZERO);
                }
            }
            for place in places(mask & chunk.pending) {
                let Some(key) = chunk.keys[place] else {
                    continue;
                };
                self.restore_lane(chunk, lanes.of(key, route));
                if chunk.unrouted >> place & 1 == 1 {
                    // The routes that it stands for may have come apart since.
                    let configured = lanes.routes.configured.iter();
                    for other in configured.filter(|other| other.sink == chunk.sink) {
                        self.restore_lane(chunk, lanes.of(key, other));
                    }
                }
            }
        }
    }

    fn restore_line(&mut self, first: &ChunkOutline) {
        let number = first.id.line;
        let is_stale = first.routing != self.routing;
        let members = match first.cause {
            // Nothing passes a stale line, so it needs no members.
            _ if is_stale => Members::Lanes(Vec::new()),
            Cause::Broker | Cause::Rerouting => Members::All,
            Cause::Refused(_) | Cause::MaxHeld => Members::Many(KeySet::default()),
            Cause::DeadLetter | Cause::BusyKey => Members::Lanes(Vec::new()),
        };
        if is_stale {
            self.stale.insert(number);
        } else if members.is_of_one_key() {
            self.awake.insert(number);
        }
        let mut line = Line::new(number, first.sink, first.cause, members);
        line.next = first.id.number;
        line.is_stale = is_stale;
        // What earlier leaders knew of this is lost.
        line.sorting.has_strangers = true;
        line.sorting.has_progressed = true;
        self.add_line(line);
        self.has_news = true;
    }

    fn restore_lane(&mut self, chunk: &ChunkOutline, lane: Lane) {
        let line = self.lines.get_mut(&chunk.id.line).expect("it was restored");
        if line.is_stale {
            return;
        }
        line.remember(lane, chunk.id.number, &mut self.filters);
        if let Members::Lanes(own) = &mut line.members
            && !own.contains(&lane)
        {
            own.push(lane);
            self.by_lane.entry(lane).or_default().push(chunk.id.line);
        }
    }
}
