//! The check of tables that the next leader has to add to its own publication.

use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::Table;
use postrider_postgres::Connection;
use postrider_replication::publication;
use tokio_postgres::types::Type;

use super::findings::Findings;

const CHECK: &str = "publication";

pub(super) async fn check(
    connection: &Connection,
    publication: &str,
    table: &Table,
    findings: &mut Findings,
) -> Result<()> {
    let sql = "SELECT pg_has_role(pubowner, 'USAGE') AND pg_has_role(relowner, 'USAGE') AS may_add
        FROM pg_publication, pg_class c WHERE pubname = $1 AND c.oid = $2";
    let parameters = [
        (&publication as _, Type::TEXT),
        (&table.oid as _, Type::OID),
    ];
    let may_add: bool = connection.row(sql, &parameters).await?.get("may_add");
    let absence = format!(
        "table {} is not in publication {publication:?}",
        table.name()
    );
    if may_add {
        let message = format!("{absence} yet, so its rows are not relayed");
        let fix = "The next leader with this config adds it. \
            Then `postrider backfill` sends its older rows.";
        findings.warn(CHECK, message, fix);
    } else {
        let role = connection.target().user();
        let what = format!("{absence}, and role {role} may not add it");
        let add = publication::add_table_sql(publication, table);
        let fix = format!("Have an administrator run: {add}");
        findings.fail(CHECK, Fault::new(FaultKind::Privilege, what).with_fix(fix));
    }
    Ok(())
}
