//! A replication connection before it streams.

use std::str::FromStr;

use bytes::{Buf, BufMut, Bytes};
use pgwire_replication::protocol::framing::read_backend_message;
use postrider_event::{Fault, FaultKind, Lsn, Result};
use postrider_postgres::{Connection, OrFault, Socket, quote_identifier, quote_literal};
use tokio::io::AsyncWriteExt;
use tokio_postgres::types::Type;

use crate::failure;

/// An SQL session, which is what a pooler opens, answers a replication command with this code.
const SYNTAX_ERROR: &str = "42601";
const FIRST_VERSION_WITH_FAILOVER_SLOTS: u32 = 17;

// The tags of the protocol's messages.
const QUERY: u8 = b'Q';
const ROW_DESCRIPTION: u8 = b'T';
const DATA_ROW: u8 = b'D';
const ERROR_RESPONSE: u8 = b'E';
const READY_FOR_QUERY: u8 = b'Z';
const COPY_BOTH_RESPONSE: u8 = b'W';

/// Makes Postgres notice that we are gone while it creates a slot.
///
/// Postgres does not read the socket while it waits for open transactions, so it would keep the slot
/// after we have left. This setting makes it check, unless its operating system can't. The setting's
/// timer starts only with an SQL statement, hence the `SELECT`, and runs on through the next command.
const WATCH_CLIENT: &str = "
    DO $$ BEGIN
        SET client_connection_check_interval = '1s';
    EXCEPTION WHEN invalid_parameter_value THEN NULL;
    END $$;
    SELECT 1";

/// A connection that takes replication commands.
pub struct Walsender {
    socket: Socket,
}

impl Walsender {
    /// Takes a socket that is logged in for replication.
    pub fn new(socket: Socket) -> Self {
        Self { socket }
    }

    pub(crate) fn into_socket(self) -> Socket {
        self.socket
    }

    /// The server's timeline, which changes on a failover or a recovery, and the end of its WAL.
    pub async fn identify(&mut self) -> Result<(u32, Lsn)> {
        let row = match self.command(b"IDENTIFY_SYSTEM").await {
            Err(fault) if fault.is(SYNTAX_ERROR) => return Err(pooler_in_the_way()),
            answer => answer?,
        };
        Ok((row.get("timeline")?, row.get("xlogpos")?))
    }

    /// The process id of this connection's server process.
    pub(crate) async fn backend_pid(&mut self) -> Result<i32> {
        let row = self.command(b"SELECT pg_backend_pid() AS pid").await?;
        row.get("pid")
    }

    /// Creates a slot, and returns its first position and the name of the snapshot that shows all
    /// before it. The snapshot lasts until this connection is used again or dropped.
    pub async fn create_slot(&mut self, slot: &str, server_version: u32) -> Result<(Lsn, String)> {
        self.command(WATCH_CLIENT.as_bytes()).await?;
        let options = if server_version >= FIRST_VERSION_WITH_FAILOVER_SLOTS {
            "(SNAPSHOT 'export', FAILOVER true)"
        } else {
            "EXPORT_SNAPSHOT"
        };
        let slot = quote_identifier(slot);
        let create = format!("CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput {options}");
        let row = self.command(create.as_bytes()).await?;
        Ok((row.get("consistent_point")?, row.get("snapshot_name")?))
    }

    /// Creates a slot that Postgres drops when this connection ends, however that happens.
    pub(crate) async fn create_temporary_slot(&mut self, slot: &str) -> Result<()> {
        self.command(WATCH_CLIENT.as_bytes()).await?;
        let slot = quote_identifier(slot);
        let create =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        self.command(create.as_bytes()).await?;
        Ok(())
    }

    /// As [`Self::create_temporary_slot`], standing where `original` does.
    pub(crate) async fn copy_slot(&mut self, original: &str, slot: &str) -> Result<()> {
        let original = quote_literal(original);
        let slot = quote_literal(slot);
        let copy = format!("SELECT pg_copy_logical_replication_slot({original}, {slot}, true)");
        self.command(copy.as_bytes()).await?;
        Ok(())
    }

    /// Takes the slot, and returns the socket on which it streams from wherever it stands.
    ///
    /// `publication` comes from [`publication_option`].
    pub(crate) async fn start(mut self, slot: &str, publication: &[u8]) -> Result<Socket> {
        let slot = quote_identifier(slot);
        let mut start = format!("START_REPLICATION SLOT {slot} LOGICAL 0/0").into_bytes();
        start.put_slice(b" (proto_version '1', messages 'true', publication_names '");
        start.put_slice(publication);
        start.put_slice(b"')");
        self.command(&start).await?;
        Ok(self.socket)
    }

    /// Runs a command and returns its last row. It takes bytes because it may not be in UTF-8.
    async fn command(&mut self, command: &[u8]) -> Result<Row> {
        // A message's length counts itself and the zero that ends the text.
        let length = size_of::<u32>() + command.len() + 1;
        let mut query = vec![QUERY];
        query.put_u32(length as u32);
        query.put_slice(command);
        query.put_u8(0);
        self.socket.write_all(&query).await.or_fault()?;
        self.socket.flush().await.or_fault()?;

        let mut row = Row::default();
        loop {
            let message = read_backend_message(&mut self.socket).await.or_fault()?;
            match message.tag {
                ROW_DESCRIPTION => {
                    row.names = column_names(message.payload).ok_or_else(unexpected_answer)?;
                }
                DATA_ROW => row.values = values(message.payload).ok_or_else(unexpected_answer)?,
                ERROR_RESPONSE => return Err(failure::from_response(&message.payload)),
                READY_FOR_QUERY | COPY_BOTH_RESPONSE => return Ok(row),
                _ => {}
            }
        }
    }
}

/// A publication's name as the text of pgoutput's option, in the replication connection's encoding.
pub(crate) async fn publication_option(
    connection: &Connection,
    publication: &str,
) -> Result<Vec<u8>> {
    let quoted = quote_identifier(publication).replace('\'', "''");
    if quoted.is_ascii() {
        return Ok(quoted.into_bytes());
    }
    let encoding = connection.transfer_encoding();
    let parameters = [(&quoted as _, Type::TEXT), (&encoding as _, Type::TEXT)];
    let sql = "SELECT convert_to($1, $2) AS converted";
    let row = connection.row(sql, &parameters).await?;
    Ok(row.get("converted"))
}

/// The answer to a command, as text.
#[derive(Default)]
struct Row {
    names: Vec<String>,
    values: Vec<String>,
}

impl Row {
    fn get<T: FromStr>(&self, column: &str) -> Result<T> {
        let index = self.names.iter().position(|name| name == column);
        let text = index.and_then(|index| self.values.get(index));
        text.and_then(|text| text.parse().ok())
            .ok_or_else(unexpected_answer)
    }
}

/// Reads the body of a RowDescription.
fn column_names(mut body: Bytes) -> Option<Vec<String>> {
    /// After each name come a zero byte, and the column's origin, type and format.
    const BYTES_AFTER_NAME: usize = 1 + 18;

    let mut names = Vec::new();
    for _ in 0..body.try_get_u16().ok()? {
        let length = body.iter().position(|&byte| byte == 0)?;
        let column = body.get(..length + BYTES_AFTER_NAME)?;
        names.push(String::from_utf8_lossy(&column[..length]).into_owned());
        body.advance(length + BYTES_AFTER_NAME);
    }
    Some(names)
}

/// Reads the body of a DataRow. NULL, whose length is -1, becomes empty text.
fn values(mut body: Bytes) -> Option<Vec<String>> {
    let mut values = Vec::new();
    for _ in 0..body.try_get_u16().ok()? {
        let length = body.try_get_i32().ok()?.max(0) as usize;
        values.push(String::from_utf8_lossy(body.get(..length)?).into_owned());
        body.advance(length);
    }
    Some(values)
}

fn pooler_in_the_way() -> Fault {
    let what =
        "the server does not take replication commands, which means that a pooler is in the way";
    Fault::new(FaultKind::Pooler, what).with_fix("Point the Postgres URL at the database itself.")
}

fn unexpected_answer() -> Fault {
    Fault::new(
        FaultKind::Unknown,
        "Postgres' answer to a replication command makes no sense",
    )
}
