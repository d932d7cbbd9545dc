//! Finds out which value was undefined, since the engine's error does not say.
//!
//! A template that has failed runs a second time, with a call after each of its lookups. So events that
//! succeed pay nothing for this.

use std::{cell::Cell, collections::BTreeMap};

use minijinja::{Environment, Value, machinery::Instruction};

/// A filter that no template can name. It takes a lookup's result and the lookup's text.
pub(super) const NOTE_LOOKUP: &str = "#lookup";

thread_local! {
    static LAST_UNDEFINED: Cell<Option<String>> = const { Cell::new(None) };
}

pub(super) fn register(environment: &mut Environment<'static>) {
    environment.add_filter(NOTE_LOOKUP, |result: &Value, lookup: &str| {
        if result.is_undefined() {
            LAST_UNDEFINED.set(Some(lookup.into()));
        }
        result.clone()
    });
}

/// The text of each chain of fixed lookups such as `payload.items[0]`, by its last instruction's address.
pub(super) fn lookups(instructions: &[Instruction<'_>]) -> BTreeMap<u32, String> {
    use Instruction::{GetAttr, GetItem, LoadConst, Lookup};
    let mut lookups = BTreeMap::new();
    for (start, first) in instructions.iter().enumerate() {
        let Lookup(name) = first else { continue };
        let mut text = name.to_string();
        let mut address = start;
        loop {
            match &instructions[address + 1..] {
                [GetAttr(member), ..] => {
                    text += &format!(".{member}");
                    address += 1;
                }
                [LoadConst(key), GetItem, ..] => {
                    text += &format!("[{key:?}]");
                    address += 2;
                }
                _ => break,
            }
            lookups.insert(address as u32, text.clone());
        }
    }
    lookups
}

/// The last lookup that found nothing while `run` ran.
pub(super) fn last_during(run: impl FnOnce()) -> Option<String> {
    LAST_UNDEFINED.take();
    run();
    LAST_UNDEFINED.take()
}
