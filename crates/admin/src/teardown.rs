//! Removes what a set-up made. Adopted objects and outbox tables stay.

use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, Result};
use postrider_postgres::{Connection, quote_identifier};
use postrider_replication::slot::{self, Slot};
use tokio_postgres::types::Type;

use crate::setup;

/// Removes the relay's objects, and returns a line about each.
pub async fn remove(connection: &Connection, checkpoint: &Checkpoint) -> Result<Vec<String>> {
    let (name, publication) = (&checkpoint.slot, &checkpoint.publication);
    let this = [(name as _, Type::TEXT)];
    let mut done = Vec::new();
    let work = async {
        match Slot::find(connection, name).await? {
            Some(Slot { active_pid: Some(pid), .. }) => {
                return Err(Fault::setup(
                    format!("slot {name:?} is being read (by server process {pid})"),
                    "Stop the relay first.",
                ));
            }
            Some(slot) if checkpoint.owns_slot && slot.is_usable => {
                slot::remove(connection, name).await?;
                done.push(format!("Dropped slot {name}."));
            }
            Some(_) => done.push(format!(
                "Kept slot {name}, which Postrider did not create. It retains WAL until it is dropped."
            )),
            None => {}
        }
        let forget = async {
            for table in ["emit_keys", "dead_letters", "existing_rows", "checkpoints"] {
                connection
                    .rows(
                        &format!("DELETE FROM postrider.{table} WHERE slot = $1"),
                        &this,
                    )
                    .await?;
            }
            let hand_on = "UPDATE postrider.checkpoints SET owns_publication = owns_publication OR $2 WHERE publication = $1 RETURNING slot";
            let users = connection
                .rows(
                    hand_on,
                    &[
                        (publication, Type::TEXT),
                        (&checkpoint.owns_publication, Type::BOOL),
                    ],
                )
                .await?;
            let drop = checkpoint.owns_publication && users.is_empty();
            if drop {
                connection
                    .run(&format!(
                        "DROP PUBLICATION IF EXISTS {}",
                        quote_identifier(publication)
                    ))
                    .await?;
            }
            Ok(drop)
        };
        let verb = if connection.atomically(forget).await? {
            "Dropped"
        } else {
            "Kept"
        };
        done.push(format!("{verb} publication {publication}."));
        done.push(remove_schema(connection).await?);
        Ok(())
    };
    setup::exclusively(connection, work).await?;
    Ok(done)
}

async fn remove_schema(connection: &Connection) -> Result<String> {
    if connection
        .row("SELECT EXISTS (SELECT FROM postrider.checkpoints) OR EXISTS (SELECT FROM postrider.inbox)", &[])
        .await?
        .get(0)
    {
        return Ok("Kept schema postrider, which is still in use.".into());
    }
    // Never CASCADE: whatever users have built on these objects is theirs.
    match connection.run(postrider_postgres::schema::DROP_SQL).await {
        Ok(()) => Ok("Dropped schema postrider.".into()),
        Err(fault) if fault.sqlstate.is_some() => {
            Ok(format!("Kept schema postrider. {}.", fault.what))
        }
        Err(fault) => Err(fault),
    }
}
