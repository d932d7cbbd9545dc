//! A model operator, whose commands go by the same rules as the real ones.

use std::time::Duration;

use postrider_engine::{Time, may_edit, may_request};
use postrider_event::{LetterId, LetterState, Request};

use crate::{routes::Target, world::World};

/// Does one thing to some of the dead letters.
pub(crate) fn act(world: &mut World) {
    let mut ids: Vec<LetterId> = world.postgres.rows.keys().copied().collect();
    let action = world.random.u8(..10);
    if action > 1 {
        ids.retain(|_| world.one_in(4));
    }
    // With `--rate`, replays are due one after another.
    let spacing = Duration::from_millis(30 * world.random.u64(..2));
    for (id, place) in ids.into_iter().zip(0..) {
        match action {
            0..4 => request(world, id, Request::Replay, world.now + spacing * place),
            4..7 => edit(world, id),
            7..9 => request(world, id, Request::Discard, world.now),
            _ => delete_by_sql(world, id),
        }
    }
}

/// Mends and replays the letters that wait for an operator.
pub(crate) fn clear_up(world: &mut World) {
    let rows = world.postgres.rows.iter();
    let dead = rows.filter(|(_, row)| row.state == LetterState::Dead && row.due_at.is_none());
    let dead: Vec<LetterId> = dead.map(|(&id, _)| id).collect();
    for id in dead {
        let row = &world.postgres.rows[&id];
        let is_needed = |&target: &Target| !world.audit.is_done(row.event, target);
        if row.edits > 0 && !row.stands_for.iter().any(is_needed) {
            // No route may want it any more, and then a replay leaves it where it is.
            request(world, id, Request::Discard, world.now);
        } else {
            edit(world, id);
            request(world, id, Request::Replay, world.now);
        }
    }
}

fn request(world: &mut World, id: LetterId, request: Request, due_at: Time) {
    let whereabouts = world.postgres.whereabouts(id);
    let row = world.postgres.rows.get_mut(&id).expect("a listed letter");
    if !may_request(request, row.letter.request, whereabouts) {
        return;
    }
    row.letter.request = Some(request);
    row.letter.revision.number += 1;
    row.due_at = Some(due_at);
    if request == Request::Discard {
        give_up(world, id);
    }
    world.trace(format_args!("operator: {request:?} letter {id}"));
}

fn edit(world: &mut World, id: LetterId) {
    if may_edit(world.postgres.whereabouts(id)) {
        let row = world.postgres.rows.get_mut(&id).expect("a listed letter");
        row.edits += 1;
        world.trace(format_args!("operator: edits letter {id}"));
    }
}

fn delete_by_sql(world: &mut World, id: LetterId) {
    give_up(world, id);
    world.postgres.rows.remove(&id);
    world.has_deleted_letters = true;
    world.trace(format_args!("operator: deletes letter {id} by SQL"));
}

fn give_up(world: &mut World, id: LetterId) {
    let row = &world.postgres.rows[&id];
    world.audit.give_up(row.event, Target::Optional);
    for &target in &row.stands_for {
        world.audit.give_up(row.event, target);
    }
}
