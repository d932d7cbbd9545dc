//! Wraps the engine's filters and tests, to give them plain numbers and to charge for their work.
//!
//! A wrapper has the name of what it wraps, with a `$` in front.

use std::sync::LazyLock;

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    tests::is_sameas,
    value::{Kwargs, Rest, ValueOrKwargs},
};

use super::{
    arguments::{charge_for_items, named_argument},
    limits::{LARGEST_VALUE, allocate_value, plain_environment, within_budget},
    operators::{ITEM_BYTES, as_plain, charge_for_result, charge_for_text, comparable, length},
    ordering::{order_items, order_members},
    values::ExactNumber,
};
use crate::{
    budget::{self, Limit},
    json::decimal::Decimal,
};

/// Applies a filter of the engine, by name, to its input and its arguments.
type Wrapper = fn(&mut State<'_, '_>, &str, Vec<Value>) -> Result<Value, Error>;

/// The engine's other filters only hand values on, and its fuel covers their work.
const FILTERS: [(&[&str], Wrapper); 11] = [
    (
        &[
            "$upper",
            "$lower",
            "$title",
            "$capitalize",
            "$safe",
            "$escape",
            "$e",
            "$pprint",
            "$trim",
        ],
        convert_text,
    ),
    (&["$indent", "$replace", "$format", "$join"], grow_text),
    (&["$split", "$lines"], split_text),
    (&["$abs", "$float", "$round", "$int"], convert_number),
    (&["$sum", "$attr"], calculate),
    (&["$list", "$reverse"], copy_items),
    (&["$batch", "$slice"], group_items),
    (
        &["$map", "$select", "$reject", "$selectattr", "$rejectattr"],
        apply_to_items,
    ),
    (
        &["$sort", "$unique", "$min", "$max", "$groupby"],
        order_items,
    ),
    (&["$dictsort"], order_members),
    (&["$chain"], chain),
];

/// The engine's other tests give the same answer for a number with its digits as for a plain one.
const TESTS: [&str; 27] = [
    "$odd",
    "$even",
    "$divisibleby",
    "$number",
    "$integer",
    "$int",
    "$float",
    "$startingwith",
    "$endingwith",
    "$lower",
    "$upper",
    "$eq",
    "$equalto",
    "$==",
    "$ne",
    "$!=",
    "$lt",
    "$lessthan",
    "$<",
    "$le",
    "$<=",
    "$gt",
    "$greaterthan",
    "$>",
    "$ge",
    "$>=",
    "$in",
];

/// Some filters ask for the fuel to make their result before they make it. Here they find only enough
/// for the largest value that is allowed.
static ONE_VALUE: LazyLock<Environment<'static>> =
    LazyLock::new(|| plain_environment(LARGEST_VALUE / 64));

pub(super) fn register(environment: &mut Environment<'static>) {
    for (names, wrapper) in FILTERS {
        for &name in names {
            environment.add_filter(
                name,
                move |state: &mut State<'_, '_>, arguments: Rest<ValueOrKwargs>| {
                    let arguments = arguments.into_values();
                    if arguments.is_empty() {
                        return Err(ErrorKind::MissingArgument.into());
                    }
                    wrapper(state, &name[1..], arguments)
                },
            );
        }
    }
    for name in TESTS {
        environment.add_test(
            name,
            move |state: &mut State<'_, '_>, arguments: Rest<Value>| {
                let arguments: Option<Vec<_>> = arguments.iter().map(comparable).collect();
                state.perform_test(&name[1..], &within_budget(arguments)?)
            },
        );
    }
    // This one tells lists and maps by their identity, which a comparable stand-in would not share.
    environment.add_test("sameas", |one: &Value, other: &Value| {
        is_sameas(as_plain(one), as_plain(other))
    });
}

/// The name of a filter's wrapper, or its own if it has none.
pub(super) fn hooked_filter(filter: &str) -> &str {
    FILTERS
        .iter()
        .flat_map(|(names, _)| *names)
        .find(|name| &name[1..] == filter)
        .unwrap_or(&filter)
}

/// The name of a test's wrapper, or its own if it has none.
pub(super) fn hooked_test(test: &str) -> &str {
    TESTS
        .iter()
        .find(|name| &name[1..] == test)
        .unwrap_or(&test)
}

/// Makes the numbers among the arguments plain, also those that are given by name.
fn make_plain(arguments: &mut [Value]) {
    for argument in arguments {
        *argument = match argument
            .as_object()
            .and_then(|object| object.try_iter_pairs())
        {
            Some(pairs) if argument.is_kwargs() => {
                let plain = pairs.map(|(name, value)| (name.to_string(), as_plain(&value).clone()));
                plain.collect::<Kwargs>().into()
            }
            _ => as_plain(argument).clone(),
        };
    }
}

fn apply_as_one_value(name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match ONE_VALUE.empty_state().apply_filter(name, arguments) {
        Err(error) if error.kind() == ErrorKind::OutOfFuel => {
            within_budget(budget::stop(Limit::Size(LARGEST_VALUE)))
        }
        result => result,
    }
}

fn convert_text(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    make_plain(&mut arguments);
    for argument in &arguments {
        within_budget(charge_for_text(argument))?;
    }
    if let [text, characters] = &arguments[..] {
        // `trim` looks each character up in the list of those to remove.
        let comparisons = text
            .to_string()
            .len()
            .saturating_mul(characters.to_string().len());
        within_budget(budget::scan(comparisons))?;
    }
    state.apply_filter(name, &arguments)
}

fn grow_text(_: &mut State<'_, '_>, name: &str, mut arguments: Vec<Value>) -> Result<Value, Error> {
    make_plain(&mut arguments);
    for argument in &arguments {
        within_budget(charge_for_text(argument))?;
    }
    if name == "format" {
        check_precisions(arguments[0].as_str().unwrap_or_default())?;
        // `%(total).2f` takes its number out of a map.
        for argument in arguments
            .iter_mut()
            .filter(|argument| !argument.is_kwargs())
        {
            *argument = within_budget(comparable(argument))?;
        }
    }
    within_budget(charge_for_result(apply_as_one_value(name, &arguments)?))
}

/// Rust's formatting panics if it is asked for more digits than this, and the engine lets it.
fn check_precisions(format: &str) -> Result<(), Error> {
    const MOST_DIGITS: usize = 65_534;
    let mut rest = format;
    while let Some((_, mut field)) = rest.split_once('%') {
        if field.starts_with('(') {
            field = field.split_once(')').unwrap_or_default().1;
        }
        let from_type =
            field.trim_start_matches(|character| "#-+ .0123456789hlL".contains(character));
        let options = field[..field.len() - from_type.len()].trim_end_matches(['h', 'l', 'L']);
        let precision = options
            .split_once('.')
            .and_then(|(_, digits)| digits.parse::<usize>().ok());
        if from_type.starts_with(['e', 'E', 'f', 'F', 'g', 'G'])
            && precision.is_some_and(|digits| digits > MOST_DIGITS)
        {
            let problem = format!("`format` went past the limit of {MOST_DIGITS} digits");
            return Err(Error::new(ErrorKind::InvalidOperation, problem));
        }
        rest = from_type.strip_prefix('%').unwrap_or(from_type);
    }
    Ok(())
}

fn split_text(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    make_plain(&mut arguments);
    let text = arguments[0].as_str().unwrap_or_default();
    let separators = match arguments.get(1).and_then(Value::as_str) {
        Some(separator) => text.matches(separator).count(),
        None if name == "lines" => text.lines().count(),
        None => text.split_whitespace().count(),
    };
    let most_splits = arguments.get(2).and_then(Value::as_usize);
    let splits = separators.min(most_splits.unwrap_or(usize::MAX));
    within_budget(
        budget::allocate(text.len()).and(allocate_value(splits.saturating_mul(ITEM_BYTES))),
    )?;
    state.apply_filter(name, &arguments)
}

/// A number that the filter leaves as it is keeps its digits.
fn convert_number(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    let input = arguments[0].clone();
    make_plain(&mut arguments);
    let result = state.apply_filter(name, &arguments)?;
    let is_unchanged =
        input
            .downcast_object_ref::<ExactNumber>()
            .is_some_and(|number| match name {
                "float" => !number.value.is_integer(),
                "abs" => !number.text.starts_with('-'),
                "round" => {
                    result == number.value && Decimal::are_equal(&number.text, &result.to_string())
                }
                _ => false,
            });
    Ok(if is_unchanged { input } else { result })
}

fn calculate(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    make_plain(&mut arguments);
    if name != "sum" {
        return state.apply_filter(name, &arguments);
    }
    // With a `start` that is text or a list, each item makes the engine copy all those before it.
    let start = arguments.get(2).filter(|start| !start.is_kwargs()).cloned();
    let start = start.or_else(|| named_argument(&arguments, "start"));
    if start.is_some_and(|start| !start.is_number()) {
        let items = within_budget(length(&arguments[0]))?;
        within_budget(
            charge_for_text(&arguments[0]).and(budget::scan(items.saturating_mul(items))),
        )?;
        return state.apply_filter(name, &arguments);
    }
    arguments[0] = within_budget(comparable(&arguments[0]))?;
    state.apply_filter(name, &arguments)
}

fn copy_items(
    state: &mut State<'_, '_>,
    name: &str,
    arguments: Vec<Value>,
) -> Result<Value, Error> {
    match arguments[0].as_str() {
        Some(text) if name == "reverse" => within_budget(allocate_value(text.len()))?,
        _ => charge_for_items(&arguments[0])?,
    }
    state.apply_filter(name, &arguments)
}

fn group_items(
    _: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    /// A list takes this much however few items it has.
    const LIST_BYTES: usize = 64;
    charge_for_items(&arguments[0])?;
    let items = within_budget(length(&arguments[0]))?;
    if let Some(count) = arguments.get_mut(1) {
        *count = as_plain(count).clone();
        let count = count.as_usize().unwrap_or(1).max(1);
        let bytes = match name {
            "slice" => count.saturating_mul(LIST_BYTES),
            _ if arguments.len() > 2 => count
                .saturating_mul(ITEM_BYTES)
                .saturating_add(items / count * LIST_BYTES),
            _ => items / count * LIST_BYTES,
        };
        within_budget(allocate_value(bytes))?;
    }
    apply_as_one_value(name, &arguments)
}

/// The result is not made until it is read, but a chain of chains can stand for any number of items.
fn chain(state: &mut State<'_, '_>, name: &str, arguments: Vec<Value>) -> Result<Value, Error> {
    for list in &arguments {
        charge_for_items(list)?;
    }
    state.apply_filter(name, &arguments)
}

/// These take the name of another filter or of a test, which must be wrapped as well.
fn apply_to_items(
    state: &mut State<'_, '_>,
    name: &str,
    mut arguments: Vec<Value>,
) -> Result<Value, Error> {
    charge_for_items(&arguments[0])?;
    let place = if name.ends_with("attr") { 2 } else { 1 };
    if let Some(inner) = arguments.get(place).and_then(Value::as_str) {
        let wrapper = if name == "map" {
            hooked_filter(inner)
        } else {
            hooked_test(inner)
        };
        arguments[place] = Value::from(wrapper);
    }
    state.apply_filter(name, &arguments)
}
