//! Reads rows of several tables as one sequence, as nearly in commit order as the tables can show.

use futures_util::{Stream, StreamExt};
use postrider_event::{Result, Tuple};
use postrider_postgres::{Connection, OrFault};
use tokio_postgres::types::ToSql;

use crate::{
    Outbox,
    scan::{order_sql, prepare, values_sql},
};

/// What says which of two rows came first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chronology {
    /// The commit times that Postgres tracks, and then as for [`Self::Columns`].
    CommitTimes,
    /// Within a table, its [`Outbox::order`]. Between tables, transaction ids.
    Columns,
}

/// Some of a table's rows.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The table.
    pub outbox: Outbox,
    /// An SQL condition on its rows.
    pub condition: String,
}

/// One row of a [`merged_scan`].
pub struct SelectedRow {
    /// The place of its table among the selections.
    pub selection: usize,
    /// Its values.
    pub tuple: Tuple,
}

/// The rows of one or more selections, oldest first. They are read no faster than they are taken.
pub async fn merged_scan(
    connection: &Connection,
    selections: &[Selection],
    chronology: Chronology,
) -> Result<impl Stream<Item = Result<SelectedRow>> + use<>> {
    let charset = prepare(connection).await?;
    let sql = query(selections, chronology, connection.transfer_encoding());
    let rows = connection
        .query_raw(&sql, std::iter::empty::<&dyn ToSql>())
        .await
        .or_fault()?;
    Ok(rows.map(move |row| {
        let row = row.or_fault()?;
        let values: Vec<Option<&[u8]>> = row.get("cells");
        Ok(SelectedRow {
            selection: row.get::<_, i32>("selection") as usize,
            tuple: charset.tuple(Tuple::from_values(&values)),
        })
    }))
}

fn query(selections: &[Selection], chronology: Chronology, encoding: &str) -> String {
    // A transaction whose time Postgres has forgotten is older than all that it remembers.
    let committed = match chronology {
        Chronology::CommitTimes => {
            "coalesce(extract(epoch FROM pg_xact_commit_timestamp(xmin)) * 1000000, 0)::bigint"
        }
        Chronology::Columns => "0::bigint",
    };
    let mut parts = Vec::new();
    for (number, Selection { outbox, condition }) in selections.iter().enumerate() {
        let table = &outbox.table;
        let values = values_sql(table, encoding);
        let columns = format!("{number} AS selection, ARRAY[{values}]::bytea[] AS cells");
        let rows = format!("FROM {} WHERE {condition}", table.sql_name);
        let order = format!("ORDER BY {committed}, {}", order_sql(table, &outbox.order));
        if selections.len() == 1 {
            return format!("SELECT {columns} {rows} {order}");
        }
        // A row's turn is never before that of the rows ahead of it, so each table keeps its own order.
        parts.push(format!(
            "SELECT {columns}, row_number() OVER ahead AS place,
                max(ARRAY[{committed}, -age(xmin), cmin::text::bigint]) OVER ahead AS turn
            {rows} WINDOW ahead AS ({order} ROWS UNBOUNDED PRECEDING)"
        ));
    }
    format!(
        "SELECT selection, cells FROM ({}) parts ORDER BY turn, selection, place",
        parts.join(" UNION ALL ")
    )
}
