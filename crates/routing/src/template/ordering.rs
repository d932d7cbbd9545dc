//! The filters that compare items with each other: they order decimals by value, and return them with their digits.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::Arc,
};

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Enumerator, Object, ObjectRepr, ValueKind},
};

use super::{
    arguments::{charge_for_items, named_argument},
    limits::{allocate_value, within_budget},
    operators::{ITEM_BYTES, comparable, length, original},
};
use crate::budget;

/// Lets the engine order comparable stand-ins for the items, and then puts the items in their places.
pub(super) fn order_items(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    if arguments[0].is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    charge_for_items(&arguments[0])?;
    let items: Vec<Value> = arguments[0].try_iter()?.collect();
    let attribute = named_argument(&arguments, "attribute").or_else(|| arguments.get(1).cloned());
    let attribute = attribute.as_ref().and_then(Value::as_str);
    if let ("sort", Some(attribute)) = (name, attribute) {
        require_sort_keys(&items, attribute)?;
    }
    let mut originals = Originals::default();
    let stand_ins: Option<Vec<_>> = items
        .into_iter()
        .map(|item| originals.stand_in(item))
        .collect();
    arguments[0] = within_budget(stand_ins)?.into();
    let result = state.apply_filter(name, &arguments)?;
    Ok(match name {
        "min" | "max" => originals.restore(&result),
        "groupby" => result
            .try_iter()?
            .map(|group| originals.restore_group(&group, attribute))
            .collect(),
        _ => result
            .try_iter()?
            .map(|item| originals.restore(&item))
            .collect(),
    })
}

/// The engine takes an item whose path breaks off to equal every other, and such an order makes a sort panic.
fn require_sort_keys(items: &[Value], attribute: &str) -> Result<(), Error> {
    let paths: Vec<_> = attribute
        .split(',')
        .map(str::trim)
        .filter(|path| !path.is_empty())
        .collect();
    let [path] = paths[..] else { return Ok(()) };
    let broken = items
        .iter()
        .filter(|item| follow(item, path).is_err())
        .count();
    if broken > 0 && broken < items.len() {
        return Err(Error::new(
            ErrorKind::UndefinedError,
            format!("an item has no `{path}` to sort by"),
        ));
    }
    Ok(())
}

fn follow(item: &Value, path: &str) -> Result<Value, Error> {
    path.split('.')
        .try_fold(item.clone(), |value, part| match part.parse() {
            Ok(index) => value.get_item_by_index(index),
            Err(_) => value.get_attr(part),
        })
}

/// The items that stand-ins were made for. The engine keeps equal items in their order, so equal
/// stand-ins are given their items back in that order too.
#[derive(Default)]
struct Originals(BTreeMap<Value, VecDeque<Value>>);

impl Originals {
    /// What keeping one item takes.
    const ENTRY_BYTES: usize = 160;

    /// The stand-in of a list or a map holds its original, and that of text is the text.
    fn is_needed_for(stand_in: &Value) -> bool {
        stand_in.is_number() || stand_in.is_tuple()
    }

    fn stand_in(&mut self, item: Value) -> Option<Value> {
        let stand_in = comparable(&item)?;
        if Self::is_needed_for(&stand_in) {
            budget::allocate(Self::ENTRY_BYTES)?;
            self.0.entry(stand_in.clone()).or_default().push_back(item);
        }
        Some(stand_in)
    }

    fn restore(&mut self, stand_in: &Value) -> Value {
        let kept = Self::is_needed_for(stand_in).then(|| self.0.get_mut(stand_in)?.pop_front());
        kept.flatten().unwrap_or_else(|| original(stand_in).clone())
    }

    fn restore_group(&mut self, group: &Value, attribute: Option<&str>) -> Value {
        let stand_ins = group.get_attr("list").and_then(|list| list.try_iter());
        let items: Vec<_> = stand_ins
            .into_iter()
            .flatten()
            .map(|item| self.restore(&item))
            .collect();
        let own = items
            .first()
            .zip(attribute)
            .and_then(|(first, path)| follow(first, path).ok());
        let own = own.filter(|grouper| !grouper.is_undefined());
        let grouper = own
            .or_else(|| group.get_attr("grouper").ok())
            .unwrap_or_default();
        Value::from_object(Group {
            grouper,
            list: items.into(),
        })
    }
}

/// One result of `groupby`: a pair whose parts also have names.
#[derive(Debug)]
struct Group {
    grouper: Value,
    list: Value,
}

impl Object for Group {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key
            .as_str()
            .or_else(|| ["grouper", "list"].get(key.as_usize()?).copied())?
        {
            "grouper" => Some(self.grouper.clone()),
            "list" => Some(self.list.clone()),
            _ => None,
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(2)
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("")
            .field(&self.grouper)
            .field(&self.list)
            .finish()
    }
}

pub(super) fn order_members(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    let map = arguments[0].clone();
    if map.kind() == ValueKind::Map {
        within_budget(
            length(&map).and_then(|members| allocate_value(members.saturating_mul(4 * ITEM_BYTES))),
        )?;
    }
    arguments[0] = within_budget(comparable(&map))?;
    let restore = |pair: Value| {
        let key = pair.get_item_by_index(0)?;
        let value = map.get_item(&key)?;
        Ok(Value::from((key, value)))
    };
    state
        .apply_filter(name, &arguments)?
        .try_iter()?
        .map(restore)
        .collect()
}
