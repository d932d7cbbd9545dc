//! What the wrappers of several filters do with their arguments.

use minijinja::{Error, Value};

use super::{
    limits::{allocate_value, within_budget},
    operators::{ITEM_BYTES, length},
};

/// Charges for a copy of the list.
pub(super) fn charge_for_items(list: &Value) -> Result<(), Error> {
    within_budget(length(list).and_then(|items| allocate_value(items.saturating_mul(ITEM_BYTES))))
}

/// The argument that was given as `name=value`, if any.
pub(super) fn named_argument(arguments: &[Value], name: &str) -> Option<Value> {
    let named = arguments.last().filter(|last| last.is_kwargs())?;
    named
        .get_attr(name)
        .ok()
        .filter(|value| !value.is_undefined())
}
