//! Prints values, with numbers, objects and arrays exactly as the row wrote them.

use std::fmt::{self, Write};

use minijinja::{Environment, Error, ErrorKind, Value, value::ValueKind};

use super::{
    limits::{LARGEST_VALUE, allocate_value, within_budget},
    operators::original,
    values::{ExactNumber, Node},
};
use crate::{budget, json::quoted};

pub(super) fn register(environment: &mut Environment<'static>) {
    environment.set_formatter(|out, _, value| Printer { out, bytes: 0 }.plain(value));
    environment.add_filter("tojson", |value: &Value| {
        printed(|printer| printer.json(value, 0))
    });
    environment.add_filter("string", |value: &Value| {
        printed(|printer| printer.plain(value))
    });
}

fn printed(print: impl FnOnce(&mut Printer<'_>) -> Result<(), Error>) -> Result<String, Error> {
    let mut text = String::new();
    print(&mut Printer {
        out: &mut text,
        bytes: 0,
    })?;
    Ok(text)
}

/// Charges for what it writes, before it writes it.
struct Printer<'a> {
    out: &'a mut dyn Write,
    bytes: usize,
}

impl Write for Printer<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.bytes += text.len();
        let charged = match self.bytes {
            ..=LARGEST_VALUE => budget::allocate(text.len()),
            too_many => allocate_value(too_many),
        };
        charged.ok_or(fmt::Error)?;
        self.out.write_str(text)
    }
}

impl Printer<'_> {
    /// Prints text as it is, none as nothing, and the rest as JSON.
    fn plain(&mut self, value: &Value) -> Result<(), Error> {
        match value.as_str() {
            Some(text) => Ok(self.write_str(text)?),
            None if value.is_none() => Ok(()),
            None if value.is_number() => Ok(write!(self, "{value}")?),
            None => self.json(value, 0),
        }
    }

    fn json(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        within_budget(budget::spend(1).and(budget::descend(depth)))?;
        let value = original(value);
        if let Some(node) = value.downcast_object_ref::<Node>() {
            return Ok(self.write_str(&node.text)?);
        }
        if let Some(number) = value.downcast_object_ref::<ExactNumber>() {
            return Ok(self.write_str(&number.text)?);
        }
        match value.kind() {
            ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
            ValueKind::None => self.write_str("null")?,
            ValueKind::Bool => write!(self, "{}", value.is_true())?,
            ValueKind::Number
                if f64::try_from(value.clone()).is_ok_and(|float| !float.is_finite()) =>
            {
                return Err(Error::new(
                    ErrorKind::InvalidOperation,
                    format!("JSON has no number {value}"),
                ));
            }
            ValueKind::Number => write!(self, "{value}")?,
            ValueKind::Map => self.object(value, depth)?,
            ValueKind::Seq | ValueKind::Iterable => self.array(value, depth)?,
            _ => self.write_str(&quoted(&value.to_string()))?,
        }
        Ok(())
    }

    fn object(&mut self, object: &Value, depth: usize) -> Result<(), Error> {
        self.write_char('{')?;
        for (number, name) in object.try_iter()?.enumerate() {
            if number > 0 {
                self.write_char(',')?;
            }
            write!(self, "{}:", quoted(&name.to_string()))?;
            self.json(&object.get_item(&name)?, depth + 1)?;
        }
        Ok(self.write_char('}')?)
    }

    fn array(&mut self, array: &Value, depth: usize) -> Result<(), Error> {
        self.write_char('[')?;
        for (number, item) in array.try_iter()?.enumerate() {
            if number > 0 {
                self.write_char(',')?;
            }
            self.json(&item, depth + 1)?;
        }
        Ok(self.write_char(']')?)
    }
}
