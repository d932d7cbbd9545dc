//! Publications, and how to tell that one has changed.
//!
//! Postgres skips rows without any error while a publication is missing, renamed, filtered or
//! without the table. Each of those changes leaves a mark in the catalog that undoing it does not
//! remove: a new oid, or a new `xmin` on the publication's row.

mod filters;
mod settings;

use std::collections::BTreeMap;

use postrider_event::{Column, Fault, Result};
use postrider_outbox::{
    HAS_CHILD_TABLES_SQL, IS_LOGGED_SQL, Identity, Mapping, Outbox, Plan, Table,
};
use postrider_postgres::{Connection, quote_identifier};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

pub use self::filters::{filters, row_filter, unlisted_columns};
use self::settings::{Alteration, Settings};

/// The cause of a hole that is unlikely to be one.
pub const NEW_OWNER: &str = "the publication has a new owner, and may have been altered besides";

/// The marks of a publication and of its tables' places in it. Checkpoints store it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's oid and `xmin`, if it exists and publishes inserts.
    pub publication: Option<String>,
    /// What else its row says. Earlier versions stored none.
    pub settings: Option<Settings>,
    /// The source of events from `postrider.emit`. Earlier versions stored none.
    pub emitted_source: Option<String>,
    /// By the name that the config gives.
    pub tables: BTreeMap<String, TableMark>,
}

/// One table's part of a [`Fingerprint`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableMark {
    /// The table's oid.
    pub oid: u32,
    /// The oids of tables that it replaced.
    pub former_oids: Vec<u32>,
    /// The name that its records carry.
    pub name: String,
    /// The sources of its rows. Earlier versions stored none.
    pub identity: Option<Identity>,
    /// The name that the config finds it under, as SQL reads it.
    pub sought_as: String,
    /// Its columns when a relay last took over.
    pub columns: Vec<Column>,
    /// What its columns mean where the config does not say. Earlier versions stored none.
    pub mapping: Option<Mapping>,
    /// The catalog rows that put it in the publication. Empty if its inserts are not published.
    pub published_by: Vec<String>,
}

impl TableMark {
    /// An entry of the first release lacks the words that follow its oid.
    fn still_has(&self, entry: &str) -> bool {
        let mut rests = self
            .published_by
            .iter()
            .filter_map(|own| own.strip_prefix(entry));
        rests.any(|rest| rest.is_empty() || rest.starts_with(' '))
    }
}

impl Fingerprint {
    /// The fingerprint of a plan's publication and tables as they are now.
    pub async fn take(connection: &Connection, plan: &Plan) -> Result<Self> {
        let mark = |Outbox { table, reading, .. }: &Outbox| TableMark {
            oid: table.oid,
            former_oids: table.former_oids.clone(),
            name: table.name().into(),
            identity: Some(table.identity.clone()),
            sought_as: table.sought_as.clone(),
            columns: table.relation.columns.clone(),
            mapping: Some(reading.mapping.clone()),
            published_by: Vec::new(),
        };
        let tables = plan
            .outboxes
            .iter()
            .map(|outbox| (outbox.configured.clone(), mark(outbox)));
        let blank = Self {
            publication: None,
            settings: None,
            emitted_source: Some(plan.emitted_source.clone()),
            tables: tables.collect(),
        };
        blank.retake(connection, &plan.publication).await
    }

    /// The mark of the table with this oid.
    pub fn mark_of(&self, oid: u32) -> Option<&TableMark> {
        self.tables.values().find(|mark| mark.oid == oid)
    }

    /// Takes the fingerprint of the same tables as they are now.
    pub async fn retake(&self, connection: &Connection, publication: &str) -> Result<Self> {
        let sql = fingerprint_sql(connection.version());
        let oids: Vec<u32> = self.tables.values().map(|table| table.oid).collect();
        let names: Vec<&str> = self
            .tables
            .values()
            .map(|table| &*table.sought_as)
            .collect();
        let parameters = [
            (&publication as _, Type::TEXT),
            (&oids as _, Type::OID_ARRAY),
            (&names as _, Type::TEXT_ARRAY),
        ];
        let rows = connection.prepared_rows(&sql, &parameters).await?;
        let mut now = Self {
            publication: rows.first().map(|row| row.get("publication")),
            settings: rows.first().map(Settings::from_row),
            ..self.clone()
        };
        for (place, table) in now.tables.values_mut().enumerate() {
            table.published_by.clear();
            if let Some(row) = rows.get(place) {
                let published_by: Option<Vec<String>> = row.get("published_by");
                table.oid = row.get("oid");
                table.published_by = published_by.unwrap_or_default();
            }
        }
        Ok(now)
    }

    /// What changed since this was taken that could have made Postgres skip rows.
    pub fn harmful_change(&self, now: &Self, publication: &str) -> Option<String> {
        if now.publication.is_none() {
            return Some(format!(
                "publication {publication:?} is gone or no longer publishes inserts"
            ));
        }
        let alteration = match (&self.settings, &now.settings) {
            _ if now.publication == self.publication => Alteration::Harmless,
            (Some(then), Some(now)) => then.alteration(now),
            _ => Alteration::Other,
        };
        if alteration == Alteration::Other {
            return Some(format!(
                "publication {publication:?} was altered, renamed or made anew"
            ));
        }
        for (configured, then) in &self.tables {
            // Whether the config may leave a table out is judged elsewhere.
            let Some(now) = now.tables.get(configured).or_else(|| now.mark_of(then.oid)) else {
                continue;
            };
            let name = &then.name;
            if now.oid != then.oid {
                return Some(format!("table {name} was dropped or replaced by another"));
            }
            if !then.published_by.iter().any(|entry| now.still_has(entry)) {
                return Some(format!(
                    "table {name} was dropped, made unlogged, inherited from, \
                    taken out of publication {publication:?} or its schema, or filtered anew"
                ));
            }
        }
        (alteration == Alteration::NewOwner).then(|| NEW_OWNER.into())
    }

    /// Fails unless the publication carries every table's inserts.
    pub fn require_coverage<'a>(
        &self,
        publication: &str,
        tables: impl IntoIterator<Item = &'a Table>,
    ) -> Result<()> {
        if self.publication.is_none() {
            return Err(Fault::setup(
                format!("publication {publication:?} does not publish inserts"),
                format!("Run: {}", publish_inserts_sql(publication)),
            ));
        }
        match tables.into_iter().find(|table| !self.covers(table)) {
            None => Ok(()),
            Some(table) if table.is_partition => Err(Fault::setup(
                format!(
                    "publication {publication:?} does not send the rows of partition {} as its own",
                    table.name()
                ),
                "Name the partitioned table in the config instead, \
                or use a publication that has only the partition.",
            )),
            Some(table) => Err(Fault::setup(
                format!(
                    "publication {publication:?} does not include table {}",
                    table.name()
                ),
                format!("Run: {}", add_table_sql(publication, table)),
            )),
        }
    }

    /// Whether the publication carries this table's inserts.
    pub fn covers(&self, table: &Table) -> bool {
        self.tables
            .values()
            .any(|mark| mark.oid == table.oid && !mark.published_by.is_empty())
    }
}

/// The query behind a fingerprint. It has one row for each of the tables with the oids `$2` and the
/// names `$3`, or none unless publication `$1` publishes inserts.
fn fingerprint_sql(server_version: u32) -> String {
    let by_schema = if server_version >= 15 {
        "UNION ALL SELECT 'schema ' || n.oid || coalesce(' since ' || (
                SELECT d.xmin FROM pg_depend d WHERE classid = c.tableoid AND objid = member
                    AND refclassid = 'pg_namespace'::regclass), '')
            FROM pg_publication_namespace n WHERE pnpubid = p.oid
                AND pnnspid = (SELECT relnamespace FROM pg_class WHERE oid = member)"
    } else {
        ""
    };
    // With `pubviaroot`, a partition's rows come under the name of any ancestor that is published.
    // A publication of all tables lists only those that it excepts, which Postgres 19 allows.
    let settings = Settings::COLUMNS;
    format!(
        "SELECT p.oid || ':' || p.xmin AS publication, {settings},
            coalesce((SELECT oid FROM pg_class
                WHERE oid = to_regclass(sought_as) AND relkind <> 'v'), wanted.oid) AS oid,
            (SELECT CASE WHEN NOT bool_or(pubviaroot AND member <> c.oid)
                    AND NOT bool_or(puballtables AND entry <> 'all')
                THEN array_agg(DISTINCT entry || CASE WHEN member = c.oid THEN ''
                    ELSE ' attached ' || (SELECT string_agg(i.xmin::text, ',')
                        FROM pg_partition_ancestors(c.oid) JOIN pg_inherits i ON inhrelid = relid)
                    END)
                END
            FROM pg_class c,
                unnest(c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) member,
                LATERAL (SELECT 'all' WHERE puballtables
                    UNION ALL SELECT 'table ' || r.oid FROM pg_publication_rel r
                        WHERE prpubid = p.oid AND prrelid = member
                    {by_schema}) entries(entry)
            WHERE c.oid = wanted.oid AND {IS_LOGGED_SQL} AND NOT {HAS_CHILD_TABLES_SQL}
            ) AS published_by
        FROM pg_publication p
            LEFT JOIN unnest($2, $3) WITH ORDINALITY wanted(oid, sought_as, place) ON true
        WHERE pubname = $1 AND pubinsert ORDER BY place"
    )
}

/// Whether there is a publication with this name.
pub async fn exists(connection: &Connection, name: &str) -> Result<bool> {
    let sql = "SELECT FROM pg_publication WHERE pubname = $1";
    Ok(!connection
        .rows(sql, &[(&name, Type::TEXT)])
        .await?
        .is_empty())
}

/// Whether the table has rows from between transaction `since` and the last change that put it in the
/// publication. A slot that stands at `since` skips those. A role that may not look assumes that it has.
pub async fn has_rows_from_before_joining(
    connection: &Connection,
    name: &str,
    table: &Table,
    since: u32,
) -> Result<bool> {
    let by_schema = if connection.version() >= 15 {
        "UNION ALL SELECT unnest(ARRAY[n.xmin, d.xmin])
            FROM pg_publication_namespace n JOIN pg_depend d ON refobjid = pnnspid
            WHERE pnpubid = p.oid AND classid = 'pg_class'::regclass AND objid = $2
                AND refclassid = 'pg_namespace'::regclass"
    } else {
        ""
    };
    let sql = format!(
        "SELECT changed::text AS joined,
            has_table_privilege($2, 'SELECT') AND NOT row_security_active($2) AS may_look
        FROM pg_publication p, LATERAL (SELECT p.xmin
                UNION ALL SELECT xmin FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = $2
                {by_schema}) changes(changed)
        WHERE pubname = $1 AND age(changed) BETWEEN 0 AND age($3::text::xid) - 1
        ORDER BY age(changed) LIMIT 1"
    );
    let parameters = [
        (&name as _, Type::TEXT),
        (&table.oid as _, Type::OID),
        (&since as _, Type::OID),
    ];
    let Some(change) = connection.rows(&sql, &parameters).await?.pop() else {
        return Ok(false);
    };
    let joined: &str = change.get("joined");
    let may_look: bool = change.get("may_look");
    if !may_look {
        return Ok(true);
    }
    let sql = format!(
        "SELECT EXISTS (SELECT FROM {}
            WHERE age(xmin) BETWEEN age($1::xid) + 1 AND age($2::text::xid))",
        table.sql_name
    );
    Ok(connection
        .row(&sql, &[(&joined, Type::TEXT), (&since, Type::OID)])
        .await?
        .get("exists"))
}

/// The SQL that creates a publication of these tables.
///
/// It has inserts only, since publishing updates or deletes would make them fail on a table
/// without a key.
pub fn create_sql(name: &str, sql_names: &[&str]) -> String {
    let tables = if sql_names.is_empty() {
        String::new()
    } else {
        format!(" FOR TABLE {}", sql_names.join(", "))
    };
    let name = quote_identifier(name);
    format!(
        "CREATE PUBLICATION {name}{tables} \
        WITH (publish = 'insert', publish_via_partition_root = true);"
    )
}

/// The SQL that adds a table.
pub fn add_table_sql(name: &str, table: &Table) -> String {
    format!(
        "ALTER PUBLICATION {} ADD TABLE {};",
        quote_identifier(name),
        table.sql_name
    )
}

/// The SQL that makes a publication carry inserts again.
pub fn publish_inserts_sql(name: &str) -> String {
    format!(
        "ALTER PUBLICATION {} SET (publish = 'insert');",
        quote_identifier(name)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(publication: &str, configured: &str, oid: u32, entries: &[&str]) -> Fingerprint {
        let mark = TableMark {
            oid,
            former_oids: Vec::new(),
            name: "public.outbox".into(),
            identity: None,
            sought_as: configured.into(),
            columns: Vec::new(),
            mapping: None,
            published_by: entries.iter().map(|&entry| entry.into()).collect(),
        };
        Fingerprint {
            publication: Some(publication.into()),
            tables: [(configured.into(), mark)].into(),
            ..Fingerprint::default()
        }
    }

    fn change(now: &Fingerprint) -> Option<String> {
        fingerprint("1:10", "outbox", 7, &["table 20"]).harmful_change(now, "p")
    }

    #[test]
    fn a_second_way_into_the_publication_or_another_spelling_is_harmless() {
        assert_eq!(
            change(&fingerprint(
                "1:10",
                "outbox",
                7,
                &["schema 30", "table 20"]
            )),
            None
        );
        assert_eq!(
            change(&fingerprint("1:10", "public.outbox", 7, &["table 20"])),
            None
        );
    }

    #[test]
    fn an_altered_or_missing_publication_is_harmful() {
        let altered = fingerprint("1:11", "outbox", 7, &["table 20"]);
        assert!(change(&altered).unwrap().contains("was altered"));
        assert!(change(&Fingerprint::default()).unwrap().contains("is gone"));
    }

    #[test]
    fn a_table_that_was_replaced_or_added_again_is_harmful() {
        let replaced = fingerprint("1:10", "outbox", 8, &["table 20"]);
        assert!(change(&replaced).unwrap().contains("replaced by another"));
        let added_again = fingerprint("1:10", "outbox", 7, &["table 200"]);
        assert!(change(&added_again).unwrap().contains("taken out of"));
    }

    #[test]
    fn an_entry_of_the_first_release_matches_its_longer_form() {
        assert_eq!(
            change(&fingerprint("1:10", "outbox", 7, &["table 20 attached 5"])),
            None
        );
    }
}
