//! A replication connection before it streams.

use bytes::{Buf, Bytes};
use pgwire_replication::protocol::{ErrorFields, framing::read_backend_message};
use postrider_event::{Fault, Lsn, Result};
use postrider_postgres::{Connection, OrFault, Socket, quote_identifier, server_fault};

use tokio::io::AsyncWriteExt;
use tokio_postgres::types::Type;

/// A connection that takes replication commands.
pub struct Link {
    pub(crate) socket: Socket,
}

pub(crate) fn reported(error: &[u8]) -> Fault {
    let error = ErrorFields::parse(error);
    server_fault(
        &error.code.unwrap_or_default(),
        &error.message.unwrap_or_default(),
    )
}

impl Link {
    /// Takes a socket that is logged in for replication.
    pub fn new(socket: Socket) -> Self {
        Self { socket }
    }

    /// The server's timeline, which changes on a failover or a recovery, and the end of its WAL.
    pub async fn identify(&mut self) -> Result<(u32, Lsn)> {
        let row = self.command("IDENTIFY_SYSTEM").await.map_err(|fault| match fault.is("42601") {
            true => Fault::setup(
                "the server does not take replication commands, which means that a pooler is in the way",
                "Point the Postgres URL at the database itself.",
            ),
            false => fault,
        })?;
        Ok((field(&row, 1)?, field(&row, 2)?))
    }

    /// The process id of this connection's server process.
    pub(crate) async fn backend_pid(&mut self) -> Result<i32> {
        field(&self.command("SELECT pg_backend_pid()").await?, 0)
    }

    /// Creates a slot, and returns its first position and the name of the snapshot that shows all
    /// before it. The snapshot lasts until this link is used again or dropped.
    pub async fn create_slot(&mut self, slot: &str, server_version: u32) -> Result<(Lsn, String)> {
        // While Postgres waits for open transactions it does not read the socket, so it would keep the
        // slot after we are gone. This setting makes it look, unless its operating system can't. Only an
        // SQL statement starts the setting's timer, which then runs on through the next command.
        let watch_client = "DO $$ BEGIN SET client_connection_check_interval = '1s';
            EXCEPTION WHEN invalid_parameter_value THEN NULL; END $$; SELECT 1";
        self.command(watch_client).await?;
        let options = if server_version >= 17 {
            "(SNAPSHOT 'export', FAILOVER true)"
        } else {
            "EXPORT_SNAPSHOT"
        };
        let slot = quote_identifier(slot);
        let row = self
            .command(&format!(
                "CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput {options}"
            ))
            .await?;
        Ok((field(&row, 1)?, field(&row, 2)?))
    }

    /// Takes the slot and starts to stream from wherever it stands. `publication` is [`names_option`]'s.
    pub(crate) async fn start(&mut self, slot: &str, publication: &[u8]) -> Result<()> {
        let start = format!(
            "START_REPLICATION SLOT {} LOGICAL 0/0",
            quote_identifier(slot)
        );
        let options = b" (proto_version '1', messages 'true', publication_names '";
        self.command([start.as_bytes(), options, publication, b"')"].concat())
            .await
            .map(drop)
    }

    async fn command(&mut self, command: impl AsRef<[u8]>) -> Result<Vec<String>> {
        let text = command.as_ref();
        let query = [
            b"Q",
            &(text.len() as u32 + 5).to_be_bytes()[..],
            text,
            b"\0",
        ]
        .concat();
        self.socket
            .write_all(&query)
            .await
            .and(self.socket.flush().await)
            .or_fault()?;
        let mut row = Vec::new();
        loop {
            let message = read_backend_message(&mut self.socket).await.or_fault()?;
            match message.tag {
                b'D' => row = data_row(message.payload).ok_or_else(unexpected_answer)?,
                b'E' => return Err(reported(&message.payload)),
                b'Z' | b'W' => return Ok(row),
                _ => {}
            }
        }
    }
}

/// A publication's name as the text of pgoutput's option, in the encoding of the replication connection.
pub(crate) async fn names_option(connection: &Connection, publication: &str) -> Result<Vec<u8>> {
    let quoted = quote_identifier(publication).replace('\'', "''");
    if quoted.is_ascii() {
        return Ok(quoted.into_bytes());
    }
    let encoding = connection.transfer_encoding();
    let parameters = [(&quoted as _, Type::TEXT), (&encoding as _, Type::TEXT)];
    Ok(connection
        .row("SELECT convert_to($1, $2)", &parameters)
        .await?
        .get(0))
}

fn data_row(mut row: Bytes) -> Option<Vec<String>> {
    let fields = (0..row.try_get_u16().ok()?).map(|_| {
        let length = row.try_get_i32().ok()?.max(0) as usize;
        let text = String::from_utf8_lossy(row.get(..length)?).into_owned();
        row.advance(length);
        Some(text)
    });
    fields.collect()
}

fn field<T: std::str::FromStr>(row: &[String], index: usize) -> Result<T> {
    row.get(index)
        .and_then(|text| text.parse().ok())
        .ok_or_else(unexpected_answer)
}

fn unexpected_answer() -> Fault {
    Fault::transient("Postgres' answer to a replication command makes no sense")
}
