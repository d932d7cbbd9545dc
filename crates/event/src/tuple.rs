//! A row's values.

use bytes::{BufMut, Bytes};

/// One value of a [`Tuple`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    /// SQL's NULL.
    Null,
    /// The value as Postgres prints it.
    Text(&'a [u8]),
    /// Postgres left the value out. It does so with a long, unchanged value, when an UPDATE moves a row
    /// into a publication's row filter and so is sent as an insert.
    Omitted,
    /// Text with characters that Unicode lacks. Their bytes are spelt out, as in `\xA9`.
    Unconvertible(&'a [u8]),
}

impl<'a> Cell<'a> {
    /// Its text, if it has any.
    pub fn text(self) -> Option<&'a [u8]> {
        match self {
            Self::Text(text) | Self::Unconvertible(text) => Some(text),
            Self::Null | Self::Omitted => None,
        }
    }

    fn tag(self) -> u8 {
        match self {
            Self::Null => b'n',
            Self::Text(_) => b't',
            Self::Omitted => b'u',
            Self::Unconvertible(_) => b'x',
        }
    }

    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let with_text = match rest.split_off_first()? {
            b'n' => return Some(Self::Null),
            b'u' => return Some(Self::Omitted),
            b't' => Self::Text,
            b'x' => Self::Unconvertible,
            _ => return None,
        };
        let (length, tail) = rest.split_first_chunk()?;
        let (text, tail) = tail.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        *rest = tail;
        Some(with_text(text))
    }
}

/// A row's values as text, in pgoutput's `TupleData` layout. Dead letters store these bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuple(Bytes);

impl Tuple {
    /// Takes the tuple at the start of `bytes`, or nothing if it is malformed.
    pub fn take(bytes: &mut Bytes) -> Option<Self> {
        let (count, mut rest) = bytes.split_first_chunk()?;
        for _ in 0..u16::from_be_bytes(*count) {
            Cell::take(&mut rest)?;
        }
        let length = bytes.len() - rest.len();
        Some(Self(if rest.is_empty() {
            std::mem::take(bytes)
        } else {
            bytes.split_to(length)
        }))
    }

    /// Builds a tuple, with `None` for NULL.
    pub fn from_values<V: AsRef<[u8]>>(values: &[Option<V>]) -> Self {
        Self::from_cells(values.iter().map(|value| match value {
            Some(text) => Cell::Text(text.as_ref()),
            None => Cell::Null,
        }))
    }

    /// Builds a tuple.
    pub fn from_cells<'a>(cells: impl Iterator<Item = Cell<'a>> + Clone) -> Self {
        let size: usize = cells
            .clone()
            .map(|cell| 1 + cell.text().map_or(0, |text| 4 + text.len()))
            .sum();
        let mut bytes = Vec::with_capacity(2 + size);
        bytes.put_u16(cells.clone().count() as u16);
        for cell in cells {
            bytes.put_u8(cell.tag());
            if let Some(text) = cell.text() {
                bytes.put_u32(text.len() as u32);
                bytes.put_slice(text);
            }
        }
        Self(bytes.into())
    }

    /// The values in column order.
    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> + Clone {
        let mut rest = &self.0[2..];
        std::iter::from_fn(move || Cell::take(&mut rest))
    }

    /// The values in column order, with `None` for NULL.
    pub fn values(&self) -> impl Iterator<Item = Option<&[u8]>> {
        self.cells().map(Cell::text)
    }

    /// The value of one column, unless it is NULL.
    pub fn value(&self, column: usize) -> Option<&[u8]> {
        self.values().nth(column).flatten()
    }

    /// A copy that does not keep the buffer alive from which this one was taken.
    pub fn detached(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0))
    }

    /// The encoded tuple, from which its values can be sliced without a copy.
    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}
