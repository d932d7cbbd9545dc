//! JSON as templates see it: parsed one level at a time, and remembering how it was written.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use minijinja::{
    Value,
    value::{Enumerator, Object, ObjectRepr},
};
use postrider_event::Text;

use crate::{
    budget,
    json::{self, Kind},
};

/// A member with this much text is cached once it is read, so that a loop doesn't read it on every turn.
const CACHED_BYTES: usize = 256;
/// Cached members are freed by recursion, on the caller's stack.
const CACHED_DEPTH: usize = 32;

/// The value of valid JSON text.
pub(crate) fn from_json(text: &Text) -> Value {
    at_depth(text.slice_ref(text.trim()), 0).unwrap_or_default()
}

/// A copy of a row's text. It is undefined if the budget runs out.
pub(crate) fn from_text(text: &str) -> Value {
    budget::allocate(text.len()).map_or(Value::UNDEFINED, |()| text.into())
}

/// The value of a JSON number or a numeric column. `NaN` and `Infinity` stay text.
pub(crate) fn from_number(text: Text) -> Value {
    // The engine takes the largest i64 and i128 to equal the float above them. That would break the
    // order of a sort, and panic, so they get the next wider type.
    let value = match text.parse::<i128>() {
        Ok(0) if text.starts_with('-') => Value::from(0),
        Ok(integer) if (i64::MIN.into()..i64::MAX.into()).contains(&integer) => {
            return (integer as i64).into();
        }
        Ok(integer) if integer < i128::MAX => return integer.into(),
        _ => match text.parse::<f64>() {
            Ok(float) if text.ends_with(|last: char| last.is_ascii_digit()) => Value::from(float),
            _ => return Value::from(&*text),
        },
    };
    Value::from_object(ExactNumber { text, value })
}

fn at_depth(text: Text, depth: usize) -> Option<Value> {
    budget::spend(1)?;
    Some(match Kind::of(&text) {
        Kind::Object | Kind::Array => Value::from_object(Node {
            text,
            depth,
            index: OnceLock::new(),
            cache: Mutex::default(),
        }),
        Kind::String => {
            budget::scan(text.len())?;
            if text.len() >= CACHED_BYTES {
                budget::allocate(text.len())?;
            }
            Value::from(&*json::unquoted(&text))
        }
        Kind::Boolean => text.starts_with('t').into(),
        Kind::Null => ().into(),
        Kind::Number => {
            budget::scan(text.len())?;
            from_number(text)
        }
    })
}

/// A number with its digits. Comparing `10.50` needs a float, but printing that float would give `10.5`,
/// and would round an amount with twenty digits.
#[derive(Debug)]
pub(super) struct ExactNumber {
    pub text: Text,
    pub value: Value,
}

impl Object for ExactNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        self.value.is_true()
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.value)
    }
}

/// An object or an array. Once the budget has run out, it looks empty.
#[derive(Debug)]
pub(super) struct Node {
    pub text: Text,
    depth: usize,
    index: OnceLock<Index>,
    cache: Mutex<BTreeMap<usize, Value>>,
}

#[derive(Debug, Default)]
struct Index {
    /// An object's names, sorted. An array has none.
    names: Vec<Text>,
    /// Where each item or member is in the text.
    spans: Vec<Range<usize>>,
}

impl Node {
    fn is_array(&self) -> bool {
        Kind::of(&self.text) == Kind::Array
    }

    fn index(&self) -> Option<&Index> {
        budget::spend(1)?;
        budget::descend(self.depth + 1)?;
        if let Some(index) = self.index.get() {
            return Some(index);
        }
        match self.read_index() {
            Some(index) => Some(self.index.get_or_init(|| index)),
            // Text that an operator edited may not be valid, and then it has no members.
            None => budget::is_left().then(|| self.index.get_or_init(Index::default)),
        }
    }

    fn read_index(&self) -> Option<Index> {
        let span = |part: &str| {
            let start = part.as_ptr().addr() - self.text.as_ptr().addr();
            start..start + part.len()
        };
        if self.is_array() {
            return Some(Index {
                names: Vec::new(),
                spans: json::items(&self.text, span)?,
            });
        }
        let shared = |name| match name {
            Cow::Borrowed("") => Text::new(),
            Cow::Borrowed(name) => self.text.slice_ref(name),
            Cow::Owned(name) => Text::from(name),
        };
        let members = json::members(&self.text, span)?;
        let (names, spans) = members
            .into_iter()
            .map(|(name, span)| (shared(name), span))
            .unzip();
        Some(Index { names, spans })
    }

    fn child(&self, span: &Range<usize>) -> Option<Value> {
        let read = || {
            at_depth(
                self.text.slice_ref(&self.text[span.clone()]),
                self.depth + 1,
            )
        };
        if span.len() < CACHED_BYTES || self.depth >= CACHED_DEPTH {
            return read();
        }
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = cache.get(&span.start) {
            return Some(value.clone());
        }
        let value = read()?;
        cache.insert(span.start, value.clone());
        Some(value)
    }
}

impl Object for Node {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.is_array() {
            ObjectRepr::Seq
        } else {
            ObjectRepr::Map
        }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        if !self.is_array() {
            return self.get_value_by_str(key.as_str()?);
        }
        self.child(self.index()?.spans.get(key.as_usize()?)?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        let index = self.index()?;
        let found = index
            .names
            .binary_search_by(|name| (**name).cmp(key))
            .ok()?;
        self.child(&index.spans[found])
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let length = self.enumerator_len().unwrap_or(0);
        if self.is_array() {
            return Enumerator::Seq(length);
        }
        let node = self.clone();
        let name = move |number: usize| {
            let name = node.index().map(|index| &index.names[number]);
            name.map_or(Value::UNDEFINED, |name| from_text(name))
        };
        Enumerator::Iter(Box::new((0..length).map(name)))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.index().map_or(0, |index| index.spans.len()))
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(budget::scan(self.text.len()).map_or("", |()| &self.text))
    }
}
