//! Which changes of a column's type make Postgres rewrite the table.

const VARCHAR: u32 = 1043;
const VARBIT: u32 = 1562;
const NUMERIC: u32 = 1700;
/// `time`, `timestamp`, `timestamptz` and `timetz`.
const TIMES: [u32; 4] = [1083, 1114, 1184, 1266];
/// The precision of a time that states none.
const FULL_PRECISION: i32 = 6;
/// What Postgres adds to the modifier of a numeric, which has the precision in its upper 16 bits
/// and the scale in its lower ones.
const NUMERIC_OFFSET: i32 = 4;
const NO_MODIFIER: i32 = -1;
/// The type of a column that was dropped.
const DROPPED: u32 = 0;

/// A type, with its length, precision or scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ColumnType {
    oid: u32,
    modifier: i32,
}

/// Whether a change of type rewrites the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rewrites {
    No,
    Yes,
    /// It does, unless `pg_cast` says that these types store their values alike.
    UnlessBinaryCoercible {
        from: u32,
        to: u32,
    },
}

impl ColumnType {
    /// Reads `oid:modifier`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (oid, modifier) = text.split_once(':')?;
        Some(Self {
            oid: oid.parse().ok()?,
            modifier: modifier.parse().ok()?,
        })
    }

    pub(super) fn change_to(self, new: Self) -> Rewrites {
        if self == new || new.oid == DROPPED {
            Rewrites::No
        } else if self.oid != new.oid && new.modifier == NO_MODIFIER {
            Rewrites::UnlessBinaryCoercible {
                from: self.oid,
                to: new.oid,
            }
        } else if self.oid == new.oid && self.fits_into(new.modifier) {
            Rewrites::No
        } else {
            Rewrites::Yes
        }
    }

    /// Whether Postgres knows that every value stays as it is under another modifier.
    fn fits_into(self, new: i32) -> bool {
        let old = self.modifier;
        if new == NO_MODIFIER {
            return true;
        }
        let is_wider = old != NO_MODIFIER && new >= old;
        let scale = |modifier: i32| modifier.wrapping_sub(NUMERIC_OFFSET) & 0xffff;
        match self.oid {
            VARCHAR | VARBIT => is_wider,
            NUMERIC => is_wider && scale(old) == scale(new),
            oid if TIMES.contains(&oid) => is_wider || new == FULL_PRECISION,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(from: &str, to: &str) -> Rewrites {
        ColumnType::parse(from)
            .unwrap()
            .change_to(ColumnType::parse(to).unwrap())
    }

    fn numeric(precision: i32, scale: i32) -> String {
        format!("1700:{}", (precision << 16) + scale + NUMERIC_OFFSET)
    }

    #[test]
    fn only_a_narrower_varchar_rewrites() {
        assert_eq!(change("1043:54", "1043:104"), Rewrites::No);
        assert_eq!(change("1043:54", "1043:-1"), Rewrites::No);
        assert_eq!(change("1043:104", "1043:54"), Rewrites::Yes);
        assert_eq!(change("1043:-1", "1043:54"), Rewrites::Yes);
    }

    #[test]
    fn a_numeric_is_rewritten_unless_only_its_precision_grows() {
        assert_eq!(change(&numeric(10, 2), &numeric(12, 2)), Rewrites::No);
        assert_eq!(change(&numeric(10, 2), &numeric(12, 3)), Rewrites::Yes);
        assert_eq!(change(&numeric(10, 2), &numeric(8, 2)), Rewrites::Yes);
    }

    #[test]
    fn another_type_depends_on_its_cast_unless_it_has_a_limit() {
        assert_eq!(
            change("1043:54", "25:-1"),
            Rewrites::UnlessBinaryCoercible { from: 1043, to: 25 }
        );
        assert_eq!(change("25:-1", "1043:54"), Rewrites::Yes);
    }

    #[test]
    fn dropping_a_column_rewrites_nothing() {
        assert_eq!(change("1043:54", "0:54"), Rewrites::No);
    }
}
