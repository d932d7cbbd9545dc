//! A payload as the validator reads it: parsed only as far as the schema looks, and within the budget.

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell},
    fmt::Write,
    slice,
    sync::Arc,
};

use jsonschema::{
    JsonType, Retrieve, ValidationOptions,
    json::{Array, Json, JsonNumber, Node, NodeIdentity, Object},
};
use serde_json::Value;

use crate::{
    budget,
    json::{self, Kind, decimal::Decimal},
};

/// The settings of a validator that reads a [`Payload`].
pub(super) type Options<'a> = ValidationOptions<'a, Arc<dyn Retrieve>, Payload>;

/// Far more than an error takes, so that the errors which nobody will read end the search early.
const ERROR_BYTES: usize = 16 * 1024;

/// Tells the validator which types stand for JSON.
pub(super) struct Payload;

impl Json for Payload {
    type Node<'a> = Instance<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    const SORTED_MEMBERS: bool = true;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.into()
    }

    fn with_string_node<T>((): &mut (), name: &str, work: impl FnOnce(Instance<'_>) -> T) -> T {
        let quoted = json::quoted(name);
        let tree = Tree::new(&quoted);
        work(Instance::root(&tree, 0, &Cell::default()))
    }
}

/// The text of a value, and its items or members once they have been asked for.
pub(super) struct Tree<'a> {
    text: &'a str,
    children: OnceCell<Box<Children<'a>>>,
}

enum Children<'a> {
    Items(Vec<Tree<'a>>),
    Members(Vec<Member<'a>>),
}

type Member<'a> = (Cow<'a, str>, Tree<'a>);

impl<'a> Tree<'a> {
    /// `text` is valid JSON without white space around it.
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            text,
            children: OnceCell::new(),
        }
    }

    fn read_children(&self) -> Option<Children<'a>> {
        budget::allocate(size_of::<Children<'_>>())?;
        Some(if Kind::of(self.text) == Kind::Array {
            let mut items = json::items(self.text, Tree::new)?;
            items.shrink_to_fit();
            Children::Items(items)
        } else {
            let mut members = json::members(self.text, Tree::new)?;
            members.shrink_to_fit();
            Children::Members(members)
        })
    }
}

/// A value and its place in the payload. Once the budget has run out, it looks empty.
#[derive(Clone, Copy)]
pub(super) struct Instance<'a> {
    tree: &'a Tree<'a>,
    depth: usize,
    /// About the length of its path, which each error holds a copy of.
    path_bytes: usize,
    steps_per_name: usize,
    /// Set if the validator makes an error while the budget lasts, and so from the payload as it really is.
    found_error: &'a Cell<bool>,
}

impl<'a> Instance<'a> {
    pub(super) fn root(
        tree: &'a Tree<'a>,
        steps_per_name: usize,
        found_error: &'a Cell<bool>,
    ) -> Self {
        Self {
            tree,
            depth: 0,
            path_bytes: 0,
            steps_per_name,
            found_error,
        }
    }

    fn kind(&self) -> Kind {
        budget::spend(1);
        Kind::of(self.tree.text)
    }

    fn child(&self, name: &str, tree: &'a Tree<'a>) -> Self {
        const INDEX_BYTES: usize = 8;
        Self {
            tree,
            depth: self.depth + 1,
            path_bytes: self.path_bytes + name.len() + INDEX_BYTES,
            ..*self
        }
    }

    fn children(&self) -> Option<&'a Children<'a>> {
        budget::spend(1)?;
        budget::descend(self.depth + 1)?;
        if self.tree.children.get().is_none() {
            let children = self.tree.read_children()?;
            self.tree.children.get_or_init(|| Box::new(children));
        }
        self.tree.children.get().map(Box::as_ref)
    }

    /// Appends text that is the same for two values exactly if JSON Schema takes them to be equal.
    pub(super) fn write_canonical(&self, out: &mut String) -> Option<()> {
        let start = out.len();
        if let Some(array) = self.as_array() {
            out.push('[');
            array
                .elements()
                .try_for_each(|item| item.write_canonical(out))?;
            out.push(']');
            return budget::allocate(2);
        } else if let Some(object) = self.as_object() {
            out.push('{');
            for (name, value) in object.members() {
                budget::allocate(name.len())?;
                write!(out, "{}\"{name}", name.len()).ok()?;
                value.write_canonical(out)?;
            }
            out.push('}');
            return budget::allocate(2);
        } else if let Some(text) = self.as_string() {
            write!(out, "{}\"{text}", text.len()).ok()?;
        } else if let Some(number) = self.as_number() {
            write!(out, "#{};", number.decimal()).ok()?;
        } else {
            out.push_str(self.tree.text);
        }
        budget::allocate(out.len() - start)
    }
}

impl<'a> Node<'a, Payload> for Instance<'a> {
    type Object = Members<'a>;
    type Array = Items<'a>;
    type Number = Number<'a>;

    fn as_object(&self) -> Option<Members<'a>> {
        (self.kind() == Kind::Object).then_some(Members(*self))
    }

    fn as_array(&self) -> Option<Items<'a>> {
        (self.kind() == Kind::Array).then_some(Items(*self))
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        let text = self.tree.text;
        let read = || {
            budget::scan(text.len())
                .map(|()| json::unquoted(text))
                .unwrap_or_default()
        };
        (self.kind() == Kind::String).then(read)
    }

    fn as_number(&self) -> Option<Number<'a>> {
        let text = self.tree.text;
        let read = || Number(budget::spend(text.len() / 4).map_or("0", |()| text));
        (self.kind() == Kind::Number).then(read)
    }

    fn as_boolean(&self) -> Option<bool> {
        (self.kind() == Kind::Boolean).then(|| self.tree.text == "true")
    }

    fn is_null(&self) -> bool {
        self.kind() == Kind::Null
    }

    fn is_number(&self) -> bool {
        self.kind() == Kind::Number
    }

    fn json_type(&self) -> JsonType {
        match self.kind() {
            Kind::Null => JsonType::Null,
            Kind::Boolean => JsonType::Boolean,
            Kind::Number => JsonType::Number,
            Kind::String => JsonType::String,
            Kind::Array => JsonType::Array,
            Kind::Object => JsonType::Object,
        }
    }

    fn equals_value(&self, expected: &Value) -> bool {
        match expected {
            Value::Null => self.is_null(),
            Value::Bool(expected) => self.as_boolean() == Some(*expected),
            Value::String(expected) => self.as_string().is_some_and(|text| text == *expected),
            Value::Number(expected) => self
                .as_number()
                .is_some_and(|number| Decimal::are_equal(number.0, &expected.to_string())),
            Value::Array(expected) => self.as_array().is_some_and(|array| {
                array.len() == expected.len()
                    && array
                        .elements()
                        .zip(expected)
                        .all(|(item, expected)| item.equals_value(expected))
            }),
            Value::Object(expected) => self.as_object().is_some_and(|object| {
                let has = |(name, value)| {
                    object
                        .get(name)
                        .is_some_and(|member| member.equals_value(value))
                };
                object.len() == expected.len() && expected.iter().all(has)
            }),
        }
    }

    /// The validator asks for this only to put it into an error, and errors are printed without their value.
    fn to_value(&self) -> Cow<'a, Value> {
        if budget::is_left() {
            self.found_error.set(true);
        }
        budget::allocate(ERROR_BYTES + self.path_bytes * 16);
        Cow::Owned(Value::Null)
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(self.tree.text.as_ptr().addr()))
    }
}

pub(super) struct Members<'a>(Instance<'a>);

impl<'a> Members<'a> {
    fn all(&self) -> &'a [Member<'a>] {
        match self.0.children() {
            Some(Children::Members(members)) => members,
            _ => &[],
        }
    }
}

impl<'a> Object<'a, Payload> for Members<'a> {
    type Node = Instance<'a>;
    type MemberName = &'a str;
    type MembersIter = Walk<'a, Member<'a>>;

    fn len(&self) -> usize {
        self.all().len()
    }

    fn get(&self, wanted: &String) -> Option<Instance<'a>> {
        let members = self.all();
        let found = members
            .binary_search_by(|(name, _)| (**name).cmp(wanted))
            .ok()?;
        Some(self.0.child(wanted, &members[found].1))
    }

    fn members(&self) -> Self::MembersIter {
        Walk {
            parent: self.0,
            rest: self.all().iter(),
        }
    }
}

pub(super) struct Items<'a>(Instance<'a>);

impl<'a> Items<'a> {
    fn all(&self) -> &'a [Tree<'a>] {
        match self.0.children() {
            Some(Children::Items(items)) => items,
            _ => &[],
        }
    }
}

impl<'a> Array<'a, Payload> for Items<'a> {
    type Node = Instance<'a>;
    type ElementsIter = Walk<'a, Tree<'a>>;

    fn len(&self) -> usize {
        self.all().len()
    }

    fn elements(&self) -> Self::ElementsIter {
        Walk {
            parent: self.0,
            rest: self.all().iter(),
        }
    }

    /// Sorts rather than hashes, so that no choice of items makes it slow.
    fn is_unique(&self) -> bool {
        let mut text = String::new();
        let mut spans = Vec::new();
        for item in self.elements() {
            let start = text.len();
            if item
                .write_canonical(&mut text)
                .and(budget::allocate(size_of::<[usize; 2]>()))
                .is_none()
            {
                return true;
            }
            spans.push(start..text.len());
        }
        spans.sort_unstable_by_key(|span| &text[span.clone()]);
        spans
            .windows(2)
            .all(|pair| text[pair[0].clone()] != text[pair[1].clone()])
    }
}

/// Goes through items or members, and ends early if the budget runs out.
pub(super) struct Walk<'a, T> {
    parent: Instance<'a>,
    rest: slice::Iter<'a, T>,
}

impl<'a> Iterator for Walk<'a, Tree<'a>> {
    type Item = Instance<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        budget::spend(1)?;
        Some(self.parent.child("", self.rest.next()?))
    }
}

impl<'a> Iterator for Walk<'a, Member<'a>> {
    type Item = (&'a str, Instance<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let (name, value) = self.rest.next()?;
        budget::spend((1 + self.parent.steps_per_name) * (1 + name.len() / 32))?;
        Some((name, self.parent.child(name, value)))
    }
}

/// The text of a number.
pub(super) struct Number<'a>(&'a str);

impl Number<'_> {
    pub(super) fn decimal(&self) -> Decimal<'_> {
        Decimal::new(self.0)
    }
}

impl JsonNumber for Number<'_> {
    fn as_u64(&self) -> Option<u64> {
        self.decimal().to_integer()?.try_into().ok()
    }

    fn as_i64(&self) -> Option<i64> {
        self.decimal().to_integer()?.try_into().ok()
    }

    /// The validator needs this only to test for equality, so a number that a float would round is NaN.
    fn as_f64(&self) -> Option<f64> {
        let float: f64 = self.0.parse().ok()?;
        let is_exact = float.is_finite() && Decimal::are_equal(self.0, &format!("{float:e}"));
        Some(if is_exact { float } else { f64::NAN })
    }

    fn as_str(&self) -> Cow<'_, str> {
        Cow::Borrowed(self.0)
    }

    fn to_number(&self) -> Cow<'_, serde_json::Number> {
        Cow::Owned(self.0.parse().unwrap_or_else(|_| 0.into()))
    }

    fn is_integer(&self) -> bool {
        self.decimal().is_integer()
    }

    fn is_written_as_integer(&self) -> bool {
        !self.0.contains(['.', 'e', 'E'])
    }
}
