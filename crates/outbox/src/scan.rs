//! Reads a table's rows as replication would have sent them.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use postrider_event::{Result, Tuple};
use postrider_postgres::{Charset, Connection, OrFault, quote_identifier};
use tokio_postgres::types::ToSql;

use crate::Table;

const ROWS_PER_FETCH: u64 = 5000;

/// Which rows of a table to read, and in what order.
pub struct Scan<'a> {
    /// The table.
    pub table: &'a Table,
    /// An SQL condition, as the operator wrote it.
    pub condition: Option<String>,
    /// The columns that put the oldest row first, before the order of writing. None is any order.
    pub order: Option<Vec<String>>,
    /// At most this many rows.
    pub limit: Option<u64>,
}

impl Scan<'_> {
    fn selection_sql(&self) -> String {
        // The line break ends a comment in the condition.
        format!(
            "FROM {} WHERE ({}\n)",
            self.table.sql_name,
            self.condition.as_deref().unwrap_or("true")
        )
    }

    /// Fails if the condition does not fit the table. Nothing is run.
    pub async fn validate(&self, connection: &Connection) -> Result<()> {
        let sql = format!("SELECT {}", self.selection_sql());
        connection.prepare(&sql).await.or_fault()?;
        Ok(())
    }

    /// The rows. They are read from the server no faster than they are taken, and the table stays locked
    /// against changes of its definition until the last one is.
    pub async fn rows(
        &self,
        connection: &Connection,
    ) -> Result<impl Stream<Item = Result<Tuple>> + use<>> {
        let charset = prepare(connection).await?;
        tuples(connection, &self.query(connection), charset).await
    }

    /// The rows, from a copy that the server keeps for this session. So the table is not
    /// locked while they wait to be taken. An `ALTER TABLE` would queue behind that lock, and every insert behind it.
    pub async fn rows_from_copy<'c>(
        &self,
        connection: &'c Connection,
    ) -> Result<impl Stream<Item = Result<Tuple>> + use<'c>> {
        let charset = prepare(connection).await?;
        let declare = async {
            // The condition is the operator's own SQL, but a slip in it should not be able to write.
            connection
                .run("SET TRANSACTION READ ONLY; SET LOCAL cursor_tuple_fraction = 1")
                .await?;
            let query = self.query(connection);
            let sql = format!("DECLARE copy SCROLL CURSOR WITH HOLD FOR {query}");
            connection.rows(&sql, &[]).await
        };
        connection.atomically(declare).await?;
        let count = connection
            .execute("MOVE FORWARD ALL IN copy", &[])
            .await
            .or_fault()?;
        connection.run("MOVE ABSOLUTE 0 IN copy").await?;
        let fetches = stream::iter(0..count.div_ceil(ROWS_PER_FETCH)).then(move |_| {
            let charset = charset.clone();
            async move {
                tuples(
                    connection,
                    &format!("FETCH {ROWS_PER_FETCH} FROM copy"),
                    charset,
                )
                .await
            }
        });
        Ok(fetches.try_flatten())
    }

    fn query(&self, connection: &Connection) -> String {
        let values = values_sql(self.table, connection.transfer_encoding());
        let order = match &self.order {
            Some(columns) => format!("ORDER BY {}", order_sql(self.table, columns)),
            None => String::new(),
        };
        let limit = self.limit.map_or("ALL".into(), |limit| limit.to_string());
        let selection = self.selection_sql();
        format!("SELECT {values} {selection} {order} LIMIT {limit}")
    }
}

/// The list of a table's values, as replication would send them.
pub(crate) fn values_sql(table: &Table, encoding: &str) -> String {
    // `format` uses the type's output function, as pgoutput does. A cast to text may not.
    let mut values = Vec::new();
    for column in &table.relation.columns {
        let name = quote_identifier(&column.name);
        values.push(format!(
            "CASE WHEN num_nulls({name}) = 0
                THEN convert_to(format('%s', {name}), '{encoding}') END"
        ));
    }
    values.join(", ")
}

/// What to sort by: these columns, and then the order of writing.
pub(crate) fn order_sql(table: &Table, columns: &[String]) -> String {
    let mut sql = String::new();
    for column in columns {
        sql += &format!("{}.{}, ", table.sql_name, quote_identifier(column));
    }
    // The place on disk alone says nothing across partitions, or once a vacuum has freed space.
    sql + "age(xmin) DESC, ctid"
}

pub(crate) async fn prepare(connection: &Connection) -> Result<Charset> {
    // Under row-level security a scan then fails, rather than leave rows out in silence.
    connection.run("SET row_security = off").await?;
    connection.charset().await
}

async fn tuples(
    connection: &Connection,
    sql: &str,
    charset: Charset,
) -> Result<impl Stream<Item = Result<Tuple>> + use<>> {
    let rows = connection
        .query_raw(sql, std::iter::empty::<&dyn ToSql>())
        .await
        .or_fault()?;
    Ok(rows.map(move |row| {
        let row = row.or_fault()?;
        let values: Vec<Option<&[u8]>> = (0..row.len()).map(|column| row.get(column)).collect();
        Ok(charset.tuple(Tuple::from_values(&values)))
    }))
}
