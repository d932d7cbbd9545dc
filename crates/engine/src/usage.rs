//! An amount of messages, by count and by size.

use std::ops::{Add, AddAssign, Div, Mul, SubAssign};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub messages: usize,
    pub bytes: usize,
}

impl Usage {
    pub(crate) fn one(bytes: usize) -> Self {
        Self { messages: 1, bytes }
    }

    /// Whether it has reached neither part of the limit.
    pub(crate) fn is_below(self, limit: Self) -> bool {
        self.messages < limit.messages && self.bytes < limit.bytes
    }

    fn combine(self, other: Self, each: fn(usize, usize) -> usize) -> Self {
        Self {
            messages: each(self.messages, other.messages),
            bytes: each(self.bytes, other.bytes),
        }
    }

    pub(crate) fn saturating_sub(self, other: Self) -> Self {
        self.combine(other, usize::saturating_sub)
    }

    pub(crate) fn min(self, other: Self) -> Self {
        self.combine(other, usize::min)
    }

    pub(crate) fn max(self, other: Self) -> Self {
        self.combine(other, usize::max)
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, usize::add)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Self) {
        self.messages -= other.messages;
        self.bytes -= other.bytes;
    }
}

impl Mul<usize> for Usage {
    type Output = Self;

    fn mul(self, factor: usize) -> Self {
        Self {
            messages: self.messages * factor,
            bytes: self.bytes * factor,
        }
    }
}

impl Div<usize> for Usage {
    type Output = Self;

    fn div(self, divisor: usize) -> Self {
        Self {
            messages: self.messages / divisor,
            bytes: self.bytes / divisor,
        }
    }
}
