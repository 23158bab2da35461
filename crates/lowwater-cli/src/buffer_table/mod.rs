//! Buffers as CSV, in MiniMalloc's columns and with one more for the pool.

mod columns;
mod read;
mod write;

use lowwater::arena::Problem;

use crate::table::Row;
use columns::Columns;

/// A problem, and what else its file held.
pub struct BufferTable {
    pub problem: Problem,
    /// The row of each buffer.
    pub rows: Vec<Row>,
    /// How many rows of text were above the header.
    pub title_rows: usize,
    columns: Columns,
}

impl BufferTable {
    /// The names of the columns that are only copied.
    pub fn other_columns(&self) -> impl Iterator<Item = &str> {
        self.columns.others.values().map(String::as_str)
    }
}
