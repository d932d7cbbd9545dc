//! The exact value of a JSON number, however many digits it has and however large its exponent is.

use std::{cmp::Ordering, fmt};

/// A number as significant digits and a power of ten. It borrows the digits from the number's text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decimal<'a> {
    /// How it compares with zero.
    sign: Ordering,
    /// The digits before and after the point. Together they have no zero at either end.
    digits: [&'a str; 2],
    /// The power of ten of the last digit.
    exponent: i128,
}

impl<'a> Decimal<'a> {
    /// `text` is a valid JSON number.
    pub(crate) fn new(text: &'a str) -> Self {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let magnitude = mantissa.trim_start_matches('-');
        let (mut whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        let mut fraction = fraction.trim_end_matches('0');
        let mut exponent = read_exponent(exponent) - fraction.len() as i128;
        if fraction.is_empty() {
            let significant = whole.trim_end_matches('0');
            exponent += (whole.len() - significant.len()) as i128;
            whole = significant;
        }
        whole = whole.trim_start_matches('0');
        if whole.is_empty() {
            fraction = fraction.trim_start_matches('0');
        }
        if whole.is_empty() && fraction.is_empty() {
            return Self {
                sign: Ordering::Equal,
                digits: ["", ""],
                exponent: 0,
            };
        }
        let sign = if text.starts_with('-') {
            Ordering::Less
        } else {
            Ordering::Greater
        };
        Self {
            sign,
            digits: [whole, fraction],
            exponent,
        }
    }

    pub(crate) fn is_integer(&self) -> bool {
        self.exponent >= 0
    }

    pub(crate) fn to_integer(self) -> Option<i128> {
        let scale = 10_i128.checked_pow(self.exponent.try_into().ok()?)?;
        self.significand()?
            .checked_mul(scale)?
            .checked_mul(self.sign as i128)
    }

    /// The significant digits as an integer, if that leaves room for one more digit.
    pub(crate) fn significand(&self) -> Option<i128> {
        const MOST_DIGITS: usize = 37;
        let fits = self.digit_count() <= MOST_DIGITS;
        fits.then(|| self.digits().fold(0, |value, digit| value * 10 + digit))
    }

    /// False for a divisor that is zero or has no [`Self::significand`].
    pub(crate) fn is_multiple_of(&self, divisor: &Self) -> bool {
        let Some(modulus) = divisor.significand().filter(|&modulus| modulus != 0) else {
            return false;
        };
        if self.sign == Ordering::Equal {
            return true;
        }
        if self.exponent < divisor.exponent {
            return false;
        }
        // Each zero adds a factor of 2 and of 5, and the modulus has fewer than 128 of either.
        let zeros = (self.exponent - divisor.exponent).min(128) as usize;
        let digits = self.digits().chain(std::iter::repeat_n(0, zeros));
        digits.fold(0, |remainder, digit| (remainder * 10 + digit) % modulus) == 0
    }

    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        let first_place = |number: &Self| number.exponent + number.digit_count() as i128;
        let by_size = first_place(self)
            .cmp(&first_place(other))
            .then_with(|| self.digits().cmp(other.digits()));
        let by_value = if self.sign == Ordering::Less {
            by_size.reverse()
        } else {
            by_size
        };
        self.sign.cmp(&other.sign).then(by_value)
    }

    /// Whether two JSON numbers have the same value.
    pub(crate) fn are_equal(one: &str, other: &str) -> bool {
        Decimal::new(one).compare(&Decimal::new(other)).is_eq()
    }

    fn digits(&self) -> impl Iterator<Item = i128> {
        self.digits[0]
            .bytes()
            .chain(self.digits[1].bytes())
            .map(|digit| i128::from(digit & 0xF))
    }

    fn digit_count(&self) -> usize {
        self.digits[0].len() + self.digits[1].len()
    }
}

/// An exponent of more than 30 digits is as good as infinite.
fn read_exponent(text: &str) -> i128 {
    const LARGEST: i128 = 10_i128.pow(30);
    let overflowed = if text.starts_with('-') {
        -LARGEST
    } else {
        LARGEST
    };
    text.parse().unwrap_or(overflowed).clamp(-LARGEST, LARGEST)
}

/// Prints equal numbers alike, and different ones differently.
impl fmt::Display for Decimal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.sign == Ordering::Less { "-" } else { "" };
        write!(
            f,
            "{sign}{}{}e{}",
            self.digits[0], self.digits[1], self.exponent
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_compare_by_their_exact_values() {
        let ascending: [&[&str]; 9] = [
            &["-1e999"],
            &["-10.5", "-1.050E+1"],
            &["0", "-0", "0.00", "0e999"],
            &["1e-999"],
            &["0.05", "5e-2", "0.0500"],
            &["0.05000000000000000000001"],
            &["100", "1e2", "100.0", "0.1e3"],
            &["100.01"],
            &["1e9999999999999999999999999999999999999999999"],
        ];
        let ranked = || {
            ascending
                .iter()
                .enumerate()
                .flat_map(|(rank, all)| all.iter().map(move |text| (rank, text)))
        };
        for (rank, text) in ranked() {
            for (other_rank, other_text) in ranked() {
                let one = Decimal::new(text);
                let other = Decimal::new(other_text);
                assert_eq!(
                    one.compare(&other),
                    rank.cmp(&other_rank),
                    "{text} and {other_text}"
                );
                assert_eq!(one.to_string() == other.to_string(), rank == other_rank);
            }
        }
    }

    #[test]
    fn multiples_agree_with_integer_arithmetic() {
        for hundredths in -300..300 {
            for tenths in 1..30 {
                let value = format!("{hundredths}e-2");
                let divisor = format!("{}.{}", tenths / 10, tenths % 10);
                let is_multiple = Decimal::new(&value).is_multiple_of(&Decimal::new(&divisor));
                assert_eq!(
                    is_multiple,
                    hundredths % (tenths * 10) == 0,
                    "{value} and {divisor}"
                );
            }
        }
    }
}
