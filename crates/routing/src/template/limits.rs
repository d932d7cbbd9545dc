//! Connects the template engine to the budget.

use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior};

use crate::budget::{self, Limit};

/// The most bytes of one text or list that a template makes, and of its output.
pub(super) const LARGEST_VALUE: usize = 64 * budget::MIB;

/// An environment with only the engine's own filters. Its fuel counts instructions, and 64 bytes as one.
pub(super) fn plain_environment(fuel: usize) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(fuel as u64));
    environment
}

/// Turns a failed charge into an error, to stop the engine at once. The budget knows which limit it was.
pub(super) fn within_budget<T>(charged: Option<T>) -> Result<T, Error> {
    charged.ok_or_else(|| ErrorKind::OutOfFuel.into())
}

/// Charges for a text or list that is made.
pub(super) fn allocate_value(bytes: usize) -> Option<()> {
    if bytes > LARGEST_VALUE {
        return budget::stop(Limit::Size(LARGEST_VALUE));
    }
    budget::allocate(bytes)
}
