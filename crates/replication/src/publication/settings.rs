//! Tells a change to a publication that can't skip a row from one that may have.
//!
//! Every change writes a new version of the publication's row. The settings of the latest say nothing of the
//! versions in between, which may have published no inserts. So a change is harmless only if there was no
//! version in between, and Postgres puts a new version in the place after the last one.

use serde::{Deserialize, Serialize};
use tokio_postgres::Row;

/// What a publication's row says, apart from its name and that it publishes inserts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    oid: u32,
    owner: u32,
    /// Whether it publishes updates, deletes and truncations.
    other_actions: Vec<bool>,
    is_via_root: bool,
    /// Where its row is in the catalog.
    place: i64,
    /// Where the catalog's last row is.
    last_place: i64,
}

/// How a publication's row has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Alteration {
    /// Once, in a way that has no bearing on inserts.
    Harmless,
    /// It has a new owner and is otherwise as it was, but may have been changed more than once.
    NewOwner,
    Other,
}

impl Settings {
    /// The columns that [`Self::from_row`] reads of the publication `p`.
    pub(super) const COLUMNS: &str = "p.oid AS publication_oid, pubowner, pubviaroot,
        ARRAY[pubupdate, pubdelete, pubtruncate] AS other_actions,
        ((p.ctid::text::point)[0] * 65536 + (p.ctid::text::point)[1])::bigint AS row_place,
        (SELECT max((ctid::text::point)[0] * 65536 + (ctid::text::point)[1])::bigint
            FROM pg_publication) AS last_place";

    pub(super) fn from_row(row: &Row) -> Self {
        Self {
            oid: row.get("publication_oid"),
            owner: row.get("pubowner"),
            other_actions: row.get("other_actions"),
            is_via_root: row.get("pubviaroot"),
            place: row.get("row_place"),
            last_place: row.get("last_place"),
        }
    }

    /// Judges a row that has been written since these settings were read.
    pub(super) fn alteration(&self, now: &Self) -> Alteration {
        if now.oid != self.oid || now.is_via_root != self.is_via_root {
            return Alteration::Other;
        }
        let has_new_owner = now.owner != self.owner;
        // A vacuum frees places, so the place alone could be a coincidence.
        let is_explained = has_new_owner || now.other_actions != self.other_actions;
        if is_explained && now.place == self.last_place + 1 {
            Alteration::Harmless
        } else if has_new_owner {
            Alteration::NewOwner
        } else {
            Alteration::Other
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alteration(owner: u32, place: i64) -> Alteration {
        let settings = |owner, place, last_place| Settings {
            oid: 1,
            owner,
            other_actions: vec![false; 3],
            is_via_root: true,
            place,
            last_place,
        };
        settings(10, 1, 3).alteration(&settings(owner, place, place))
    }

    #[test]
    fn a_new_owner_is_harmless_only_in_the_very_next_version() {
        assert_eq!(alteration(11, 4), Alteration::Harmless);
        assert_eq!(alteration(11, 6), Alteration::NewOwner);
    }

    #[test]
    fn a_version_that_shows_no_change_may_have_undone_one() {
        assert_eq!(alteration(10, 4), Alteration::Other);
    }
}
