//! Prepares the values that an operator is about to take, and charges for what it will do with them.

use std::{fmt, sync::Arc};

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    value::{Enumerator, Object, ObjectRepr, Rest, Tuple, ValueKind},
};

use super::{
    limits::{LARGEST_VALUE, allocate_value, within_budget},
    values::{ExactNumber, Node},
};
use crate::budget;

/// What a list takes for each item.
pub(super) const ITEM_BYTES: usize = size_of::<Value>();
const LONGEST_RANGE: i128 = 100_000;

/// A filter that no template can name. One with several arguments returns them all, the last one first,
/// so that unpacking its result puts them back on the engine's stack as they were.
#[derive(Clone, Copy)]
pub(super) enum Hook {
    /// Before a comparison, or arithmetic that makes a number.
    Operand,
    /// Before `~`.
    Text,
    /// Before `a[b]`.
    Index,
    Add,
    Multiply,
    Slice,
    /// After an operator that makes no more than it was given.
    Made,
    /// Before `f(*list)`.
    Spread,
    /// Before a value goes into a namespace.
    Store,
    /// After `{a: b}`.
    Keys,
    /// Before `loop.cycle`.
    Cycle,
}

impl Hook {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Operand => "#operand",
            Self::Text => "#text",
            Self::Index => "#index",
            Self::Add => "#add",
            Self::Multiply => "#multiply",
            Self::Slice => "#slice",
            Self::Made => "#made",
            Self::Spread => "#spread",
            Self::Store => "#store",
            Self::Keys => "#keys",
            Self::Cycle => "#cycle",
        }
    }

    pub(super) fn arguments(self) -> u16 {
        match self {
            Self::Operand
            | Self::Text
            | Self::Made
            | Self::Spread
            | Self::Store
            | Self::Keys
            | Self::Cycle => 1,
            Self::Index | Self::Add | Self::Multiply => 2,
            Self::Slice => 4,
        }
    }
}

pub(super) fn register(environment: &mut Environment<'static>) {
    environment.add_filter(Hook::Operand.name(), |value: &Value| {
        within_budget(comparable(value))
    });
    environment.add_filter(Hook::Text.name(), |value: &Value| {
        within_budget(text(value))
    });
    environment.add_filter(Hook::Index.name(), |of: &Value, key: &Value| {
        within_budget(index(of, key))
    });
    environment.add_filter(Hook::Add.name(), |one: &Value, other: &Value| {
        within_budget(add(one, other))
    });
    environment.add_filter(Hook::Multiply.name(), |one: &Value, other: &Value| {
        within_budget(multiply(one, other))
    });
    environment.add_filter(Hook::Slice.name(), |parts: Rest<Value>| {
        within_budget(slice(&parts))
    });
    environment.add_filter(Hook::Made.name(), |value: &Value| {
        within_budget(charge_for_result(value.clone()))
    });
    environment.add_filter(Hook::Spread.name(), spread);
    environment.add_filter(Hook::Store.name(), store);
    environment.add_filter(Hook::Keys.name(), plain_keys);
    environment.add_filter(Hook::Cycle.name(), cycle);
    environment.add_function("range", range);
}

/// The plain number inside an [`ExactNumber`], or else the value itself.
pub(super) fn as_plain(value: &Value) -> &Value {
    value
        .downcast_object_ref::<ExactNumber>()
        .map_or(value, |number| &number.value)
}

/// The value with plain numbers at every depth, such that reading it is charged.
pub(super) fn comparable(value: &Value) -> Option<Value> {
    view(original(value), 0)
}

/// Undoes [`comparable`] for a list or a map.
pub(super) fn original(value: &Value) -> &Value {
    value
        .downcast_object_ref::<View>()
        .map_or(value, |view| &view.original)
}

fn view(value: &Value, depth: usize) -> Option<Value> {
    budget::scan(value.as_str().map_or(0, str::len))?;
    if !is_collection(value) {
        return Some(as_plain(value).clone());
    }
    budget::descend(depth + 1)?;
    if value.is_tuple() {
        // The engine takes a tuple to equal only another tuple.
        let items: Option<Vec<_>> = value
            .try_iter()
            .ok()?
            .map(|item| view(&item, depth + 1))
            .collect();
        return Some(Tuple::from(items?).into());
    }
    Some(Value::from_object(View {
        original: value.clone(),
        depth,
    }))
}

fn is_collection(value: &Value) -> bool {
    matches!(
        value.kind(),
        ValueKind::Seq | ValueKind::Map | ValueKind::Iterable
    )
}

/// A list or a map whose members are [`comparable`]. Once the budget has run out, it looks empty.
#[derive(Debug)]
struct View {
    original: Value,
    depth: usize,
}

impl Object for View {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.original
            .as_object()
            .map_or(ObjectRepr::Plain, |object| object.repr())
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        view(&self.original.as_object()?.get_value(key)?, self.depth + 1)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let Ok(items) = self.original.try_iter() else {
            return Enumerator::Empty;
        };
        let depth = self.depth + 1;
        Enumerator::Iter(Box::new(items.map_while(move |item| view(&item, depth))))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.original.len()
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match charge_for_text(&self.original) {
            Some(()) => write!(f, "{}", self.original),
            None => Ok(()),
        }
    }
}

/// Charges for the engine to turn a value into text. A small list can hold one large value many times.
pub(super) fn charge_for_text(value: &Value) -> Option<()> {
    allocate_value(printed_bytes(value, 0)?)
}

/// About the length of a value's text.
fn printed_bytes(value: &Value, depth: usize) -> Option<usize> {
    budget::spend(1)?;
    budget::descend(depth)?;
    let value = as_plain(original(value));
    if let Some(node) = value.downcast_object_ref::<Node>() {
        return Some(node.text.len());
    } else if let Some(text) = value.as_str() {
        return Some(text.len());
    } else if !is_collection(value) {
        // The engine prints a float without an exponent, in up to 330 characters.
        let magnitude = f64::try_from(value.clone()).map_or(0.0, |float| float.abs().log10().abs());
        let digits = if magnitude.is_finite() {
            magnitude as usize
        } else {
            0
        };
        return Some(4 + digits);
    }
    let mut bytes = 2;
    for item in value.try_iter().into_iter().flatten() {
        bytes += printed_bytes(&item, depth + 1)? + 1;
        if value.kind() == ValueKind::Map {
            bytes += printed_bytes(&value.get_item(&item).unwrap_or_default(), depth + 1)?;
        }
    }
    Some(bytes)
}

/// How many items a loop over the value would give, or bytes if it is text.
pub(super) fn length(value: &Value) -> Option<usize> {
    if let Some(length) = value.as_str().map(str::len).or_else(|| value.len()) {
        return Some(length);
    }
    let mut count = 0;
    for _ in value.try_iter().into_iter().flatten() {
        budget::spend(1)?;
        count += 1;
    }
    Some(count)
}

/// The memory that a text or a list takes, without that of its items.
fn own_bytes(value: &Value) -> Option<usize> {
    let unit = if value.as_str().is_some() {
        1
    } else {
        ITEM_BYTES
    };
    Some(length(value)?.saturating_mul(unit))
}

/// Charges for text that the engine has made.
pub(super) fn charge_for_result(value: Value) -> Option<Value> {
    allocate_value(value.as_str().map_or(0, str::len))?;
    Some(value)
}

fn text(value: &Value) -> Option<Value> {
    charge_for_text(value)?;
    Some(value.clone())
}

fn operands(left: &Value, right: &Value) -> Value {
    Tuple::from([right.clone(), left.clone()]).into()
}

fn index(indexed: &Value, key: &Value) -> Option<Value> {
    budget::scan(indexed.as_str().map_or(0, str::len))?;
    Some(operands(indexed, &comparable(key)?))
}

fn add(left: &Value, right: &Value) -> Option<Value> {
    let left = as_plain(left);
    let right = as_plain(right);
    if !left.is_number() {
        let bytes = own_bytes(left)?.saturating_add(own_bytes(right)?);
        // The engine links two lists, and copies them only once in 32 times.
        let is_linked = is_collection(left) && !left.is_tuple() && bytes <= LARGEST_VALUE;
        allocate_value(if is_linked { bytes / 32 } else { bytes })?;
    }
    Some(operands(left, right))
}

fn multiply(left: &Value, right: &Value) -> Option<Value> {
    let left = as_plain(left);
    let right = as_plain(right);
    if !left.is_number() || !right.is_number() {
        let repeated = if left.is_number() { right } else { left };
        let times = if left.is_number() { left } else { right };
        let times = i128::try_from(times.clone()).unwrap_or(0).max(0);
        let times = usize::try_from(times).unwrap_or(usize::MAX);
        allocate_value(own_bytes(repeated)?.saturating_mul(times))?;
    }
    Some(operands(left, right))
}

fn slice(parts: &[Value]) -> Option<Value> {
    let [sliced, start, stop, step] = parts else {
        return None;
    };
    budget::scan(own_bytes(sliced)?)?;
    let step = as_plain(step);
    // The engine negates a step that goes backwards, and the smallest integer has no negation.
    let step = if step.as_i64() == Some(i64::MIN) {
        Value::from(-i64::MAX)
    } else {
        step.clone()
    };
    Some(Value::from(vec![
        step,
        as_plain(stop).clone(),
        as_plain(start).clone(),
        sliced.clone(),
    ]))
}

fn spread(lists: &Value) -> Result<Value, Error> {
    let mut arguments = Vec::new();
    for list in lists.try_iter()? {
        within_budget(
            length(&list).and_then(|items| allocate_value(items.saturating_mul(ITEM_BYTES))),
        )?;
        arguments.extend(list.try_iter()?);
    }
    Ok(arguments.into())
}

/// A key is looked up as a plain number, so it must be stored as one.
fn plain_keys(map: &Value) -> Value {
    let pairs = || {
        map.as_object()
            .and_then(|map| map.try_iter_pairs())
            .into_iter()
            .flatten()
    };
    if pairs().all(|(key, _)| key.downcast_object_ref::<ExactNumber>().is_none()) {
        return map.clone();
    }
    Value::from_pairs(pairs().map(|(key, value)| (as_plain(&key).clone(), value)))
}

/// The engine divides by the number of values to cycle through. The loop itself is the first argument.
fn cycle(arguments: usize) -> Result<usize, Error> {
    if arguments < 2 {
        return Err(Error::new(
            ErrorKind::MissingArgument,
            "`loop.cycle` has no values",
        ));
    }
    Ok(arguments)
}

/// How many lists and maps a template has made and put into namespaces.
struct Stored {
    count: usize,
}

/// Each stored value may wrap the one before, which the engine then reads and frees by recursion. So
/// each costs more than the last, and that keeps their number to what a large stack can take.
fn store(state: &mut State<'_, '_>, value: &Value) -> Result<Value, Error> {
    if is_collection(value) && value.downcast_object_ref::<Node>().is_none() {
        let stored = state.get_or_insert_extension(Stored { count: 0 });
        stored.count += 1;
        within_budget(
            budget::spend(stored.count / 16).and(budget::make_room_on_stack(stored.count)),
        )?;
    }
    Ok(value.clone())
}

/// The engine's own `range` overflows on large bounds, and doesn't say what its limit is.
fn range(bounds: Rest<Value>) -> Result<Value, Error> {
    let given = bounds.iter().filter(|bound| !bound.is_none());
    let bounds = given.map(|bound| i64::try_from(as_plain(bound).clone()).map(i128::from));
    let invalid = |problem| Error::new(ErrorKind::InvalidOperation, problem);
    let (start, stop, step) = match bounds.collect::<Result<Vec<_>, _>>()?[..] {
        [stop] => (0, stop, 1),
        [start, stop] => (start, stop, 1),
        [start, stop, step] if step != 0 => (start, stop, step),
        _ => {
            return Err(invalid(
                "`range` takes one to three integers, and no step of 0".into(),
            ));
        }
    };
    let length = ((stop - start + step - step.signum()) / step).max(0);
    if length > LONGEST_RANGE {
        return Err(invalid(format!(
            "`range` went past the limit of {LONGEST_RANGE} numbers"
        )));
    }
    Ok(Value::make_iterable(move || {
        (0..length as usize).map(move |turn| (start + turn as i128 * step) as i64)
    }))
}
