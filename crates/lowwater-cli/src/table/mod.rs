//! CSV as people and spreadsheets save it. Every row beneath the header is returned or refused.

mod integer;
mod real;
mod rows;
mod totals;
mod write;

pub use integer::{parse_integer, parse_size};
pub use real::{DecimalMark, parse_real};
pub use rows::Rows;
pub use totals::{ends_with_sums, is_total_label};
pub use write::TableWriter;

use std::borrow::Cow;
use std::fmt::Display;

use csv::StringRecord;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many rows may come before the header.
pub const MOST_TITLE_ROWS: usize = 50;
/// Text with this many numbers between delimiters is taken for a row.
const ROW_NUMBERS: usize = 3;

/// Text is UTF-8, UTF-16 with a byte-order mark, or else Windows-1252, as Excel's plain CSV is.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| encoding_rs::WINDOWS_1252.decode(bytes).0, Cow::from)
}

/// A cell as a message shows it.
pub fn quoted(cell: &str) -> String {
    format!("\"{cell:.60}{}\"", if cell.chars().count() > 60 { "…" } else { "" })
}

/// A header, and the rows beneath it, read one at a time.
pub struct Table<'a> {
    /// The row that names the columns.
    pub header: Row,
    /// How many rows of text above the header were passed over.
    pub title_rows: usize,
    rows: Rows<&'a [u8]>,
}

/// A row that is not blank.
#[derive(Clone, Default)]
pub struct Row {
    /// The line that it starts on, from 1.
    pub line: usize,
    cells: StringRecord,
}

impl<'a> Table<'a> {
    /// Takes as header the row and the delimiter for which `known_columns` counts the most, and the
    /// earliest of those. A count of 0 is no header.
    pub fn open(
        text: &'a str,
        known_columns: impl Fn(&Row) -> usize,
    ) -> Result<Option<Self>, String> {
        let text = text.as_bytes();
        let mut best = (0, 0, b',');
        for delimiter in DELIMITERS {
            for (index, row) in Rows::new(text, delimiter).take(MOST_TITLE_ROWS + 1).enumerate() {
                let count = known_columns(&row);
                if count > best.0 {
                    best = (count, index, delimiter);
                }
            }
        }
        let (count, title_rows, delimiter) = best;
        if count == 0 {
            return Ok(None);
        }
        let mut rows = Rows::new(text, delimiter);
        for title in rows.by_ref().take(title_rows) {
            let numbers = title.cells().filter(|cell| cell.parse::<f64>().is_ok()).count();
            if numbers > 1 || title.cells().any(|cell| holds_numbers(cell, ROW_NUMBERS)) {
                return Err(title.fault("this row of numbers is above the header"));
            }
        }
        let Some(header) = rows.next() else { return Ok(None) };
        header.check_quotes(delimiter, header.width())?;
        Ok(Some(Self { header, title_rows, rows }))
    }

    /// Whether commas part the cells, and so cannot be the decimal mark.
    pub fn has_decimal_point(&self) -> bool {
        self.rows.delimiter == b','
    }

    /// The next row. Cells that it lacks at its end are empty.
    pub fn next_row(&mut self) -> Result<Option<Row>, String> {
        let Some(row) = self.rows.next() else { return Ok(None) };
        let width = self.header.cells.len();
        if row.cells().skip(width).any(|cell| !cell.is_empty()) {
            let count = row.cells.len();
            return Err(row.fault(format!("it has {count} cells, but the header has {width}")));
        }
        row.check_quotes(self.rows.delimiter, width)?;
        Ok(Some(row))
    }
}

/// Whether `least` of the parts of `cell`, cut at every delimiter and line break, start as numbers.
fn holds_numbers(cell: &str, least: usize) -> bool {
    let parts = cell.as_bytes().split(|byte| DELIMITERS.contains(byte) || b"\r\n".contains(byte));
    let starts = parts.filter_map(|part| part.iter().find(|byte| !b" -".contains(byte)));
    starts.filter(|start| start.is_ascii_digit()).count() >= least
}

impl Row {
    /// The cell in `column`, without the spaces around it.
    pub fn cell(&self, column: usize) -> &str {
        write::unguard(self.cells.get(column).unwrap_or("").trim())
    }

    /// Its cells, as [`cell`](Self::cell) gives them.
    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.cells.len()).map(|column| self.cell(column))
    }

    /// How many cells it has, with the empty ones.
    pub fn width(&self) -> usize {
        self.cells.len()
    }

    /// A copy, less the first cell if that is `mark`.
    pub fn without_first(&self, mark: &str) -> Self {
        let cells = self.cells.iter().skip(usize::from(self.cell(0) == mark)).collect();
        Self { line: self.line, cells }
    }

    /// A stray quote would turn the rows after it into one cell. `width` is the table's.
    pub fn check_quotes(&self, delimiter: u8, width: usize) -> Result<(), String> {
        if !self.cells.as_slice().bytes().any(|byte| b"\r\n".contains(&byte)) {
            return Ok(());
        }
        let least = (width - 1).clamp(1, ROW_NUMBERS);
        let is_row = |line: &str| line.matches(char::from(delimiter)).count() >= least;
        // A second stray quote leaves one row's cells, spread over two lines.
        let joins_rows =
            |cell: &str| cell.contains(['\r', '\n']) && is_row(cell) && holds_numbers(cell, least);
        let takes_rows = |cell: &str| cell.split(['\r', '\n']).skip(1).any(is_row);
        if self.cells.iter().any(|cell| takes_rows(cell) || joins_rows(cell)) {
            return Err(self.fault("a quote opened here takes in the rows after it"));
        }
        Ok(())
    }

    /// A message that names this row's line.
    pub fn fault(&self, cause: impl Display) -> String {
        format!("line {}: {cause}", self.line)
    }
}
