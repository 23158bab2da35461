//! Writes CSV in which no text becomes a formula when a spreadsheet opens it.

use std::io::{self, Write};

const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

/// Writes rows with commas and line feeds.
pub struct TableWriter<W: Write>(csv::Writer<W>);

impl<W: Write> TableWriter<W> {
    /// Writes to `file`.
    pub fn new(file: W) -> Self {
        Self(csv::WriterBuilder::new().flexible(true).from_writer(file))
    }

    /// Adds a cell. Text that starts like a formula gets an apostrophe, which the reader removes.
    pub fn text(&mut self, cell: &str) -> io::Result<()> {
        if cell.starts_with(FORMULA_STARTS) && !cell.parse::<f64>().is_ok_and(f64::is_finite) {
            return Ok(self.0.write_field(format!("'{cell}"))?);
        }
        Ok(self.0.write_field(cell)?)
    }

    /// Adds a cell with a whole number.
    pub fn integer(&mut self, number: impl itoa::Integer) -> io::Result<()> {
        Ok(self.0.write_field(itoa::Buffer::new().format(number))?)
    }

    /// Adds a cell with the fewest digits that read back as `number`. NaN is an empty cell.
    pub fn real(&mut self, number: f64) -> io::Result<()> {
        let mut digits = ryu::Buffer::new();
        Ok(self.0.write_field(if number.is_nan() { "" } else { digits.format(number) })?)
    }

    /// Adds `cells` as text, and ends the row.
    pub fn end_row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        cells.into_iter().try_for_each(|cell| self.text(cell.as_ref()))?;
        Ok(self.0.write_record(None::<&[u8]>)?)
    }

    /// Writes what is still buffered.
    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub(super) fn unguard(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| rest.starts_with(FORMULA_STARTS)).unwrap_or(cell)
}
