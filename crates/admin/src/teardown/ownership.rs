//! Makes sure that a teardown can finish, before it drops anything.

use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// Fails if the publication is to be dropped, and belongs to another role. No grant allows that.
pub(super) async fn require(connection: &Connection, checkpoint: &Checkpoint) -> Result<()> {
    let sql = "SELECT pg_get_userbyid(pubowner)::text AS owner FROM pg_publication
        WHERE pubname = $1 AND NOT pg_has_role(pubowner, 'USAGE')
            AND NOT EXISTS (SELECT FROM postrider.checkpoints WHERE publication = $1 AND slot <> $2)";
    let Checkpoint {
        publication, slot, ..
    } = checkpoint;
    let rows = connection
        .rows(sql, &[(publication, Type::TEXT), (slot, Type::TEXT)])
        .await?;
    let Some(row) = rows.first().filter(|_| checkpoint.owns_publication) else {
        return Ok(());
    };
    let owner: &str = row.get("owner");
    let what =
        format!("only its owner may drop publication {publication:?}, so nothing was removed");
    Err(Fault::new(FaultKind::Privilege, what).with_fix(format!(
        "Run `postrider teardown` with a Postgres URL for role {owner}, or for a superuser."
    )))
}
