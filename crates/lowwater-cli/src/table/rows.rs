//! The rows of a stream of text, with their line numbers.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Read};
use std::ops::RangeInclusive;

use csv::{ByteRecord, ReaderBuilder, StringRecord};

use super::formulas::unguard;
use crate::answer::counted;

/// Of those that fit equally well, the first wins: `1,5;2,5` is two numbers.
pub const DELIMITERS: [u8; 4] = *b"\t;|,";
/// Text with this many numbers between delimiters is taken for a row.
const ROW_NUMBERS: usize = 3;

/// Text is UTF-8, UTF-16 with a byte-order mark, or else Windows-1252, as Excel's plain CSV is.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| encoding_rs::WINDOWS_1252.decode(bytes).0, Cow::from)
}

/// A row that is not blank.
#[derive(Clone, Default)]
pub struct Row {
    /// The line that it starts on, from 1.
    pub line: usize,
    /// How many rows of empty cells are just above it. Empty lines are no rows.
    pub empty_rows_above: usize,
    cells: StringRecord,
}

impl Row {
    /// The cell in `column`, without the spaces around it. Past the row's end it is empty.
    pub fn cell(&self, column: usize) -> &str {
        unguard(self.cells.get(column).unwrap_or("").trim())
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.width()).map(|column| self.cell(column))
    }

    /// How many cells it has, with the empty ones.
    pub fn width(&self) -> usize {
        self.cells.len()
    }

    /// Less the first cell if that is `mark`.
    pub fn without_first(self, mark: &str) -> Self {
        let cells = self.cells.iter().skip(usize::from(self.cell(0) == mark)).collect();
        Self { cells, ..self }
    }

    /// Whether it is data that some delimiter parts, and so no title.
    pub fn has_numbers(&self) -> bool {
        self.cells().filter(|cell| cell.parse::<f64>().is_ok()).count() > 1
            || self.cells().any(|cell| holds_numbers(cell, ROW_NUMBERS))
    }

    /// It must have at least the first of `widths`, and nothing past the last.
    pub fn check_shape(&self, delimiter: u8, widths: RangeInclusive<usize>) -> Result<(), String> {
        let (count, (least, most)) = (self.width(), widths.into_inner());
        self.check_quotes(delimiter, most)?;
        if count < least || (most..count).any(|column| !self.cell(column).is_empty()) {
            let cells = counted(count, "cell");
            return Err(self.fault(format!("it has {cells}, but the table has {most} columns")));
        }
        Ok(())
    }

    /// A stray quote would turn the rows after it into one cell. `width` is the table's.
    pub fn check_quotes(&self, delimiter: u8, width: usize) -> Result<(), String> {
        let least = (width - 1).clamp(1, ROW_NUMBERS);
        let is_row = |line: &str| line.matches(char::from(delimiter)).count() >= least;
        // A second stray quote leaves one row's cells, spread over two lines.
        let takes_rows = |cell: &str| {
            cell.lines().skip(1).any(is_row)
                || cell.contains('\n') && is_row(cell) && holds_numbers(cell, least)
        };
        if self.cells.as_slice().contains('\n') && self.cells.iter().any(takes_rows) {
            return Err(self.fault("a quote opened here takes in the rows after it"));
        }
        Ok(())
    }

    /// A message that names this row's line.
    pub fn fault(&self, cause: impl Display) -> String {
        format!("line {}: {cause}", self.line)
    }
}

/// Whether `least` of the parts of `cell`, cut at every delimiter and line break, start as numbers.
fn holds_numbers(cell: &str, least: usize) -> bool {
    let parts = cell.as_bytes().split(|byte| DELIMITERS.contains(byte) || *byte == b'\n');
    let starts = parts.filter_map(|part| part.iter().find(|byte| !b" -".contains(byte)));
    starts.filter(|start| start.is_ascii_digit()).count() >= least
}

/// Reads the rows that are not blank. A space as delimiter stands for any run of spaces.
pub struct Rows<R> {
    delimiter: u8,
    reader: csv::Reader<LineFeeds<R>>,
    raw: ByteRecord,
}

impl<R: Read> Rows<R> {
    /// `text` is UTF-8 or Windows-1252.
    pub fn new(text: R, delimiter: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        let reader = builder.from_reader(LineFeeds { text, last: 0, has_ended: false });
        Self { delimiter, reader, raw: ByteRecord::new() }
    }

    /// Puts the next row in `row`, whose memory it reuses, and says whether there was one.
    pub fn read(&mut self, row: &mut Row) -> Result<bool, String> {
        row.empty_rows_above = 0;
        while self.reader.read_byte_record(&mut self.raw).map_err(|error| error.to_string())? {
            let cells = self.raw.iter().filter(|cell| self.delimiter != b' ' || !cell.is_empty());
            row.cells.clear();
            cells.for_each(|cell| row.cells.push_field(&decode(cell)));
            // The reader's own line for a record is that of the empty lines above it.
            let breaks = self.raw.as_slice().iter().filter(|&&byte| byte == b'\n').count();
            let ending = usize::from(!self.reader.get_ref().has_ended);
            row.line = self.reader.position().line() as usize - breaks - ending;
            // Text that is copied from Markdown ends with its fence.
            if row.cells().any(|cell| !["", "```"].contains(&cell)) {
                return Ok(true);
            }
            // A line of spaces is an empty line, but `""` is a row of one empty cell.
            row.empty_rows_above += usize::from(row.width() > 1 || row.cells.get(0) == Some(""));
        }
        Ok(false)
    }
}

impl Iterator for Rows<&[u8]> {
    type Item = Row;

    /// Text in memory cannot fail to be read.
    fn next(&mut self) -> Option<Row> {
        let mut row = Row::default();
        self.read(&mut row).ok()?.then_some(row)
    }
}

/// Turns CR and CRLF into LF, which alone the CSV reader counts as a line.
struct LineFeeds<R> {
    text: R,
    last: u8,
    has_ended: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, mut kept) = (self.text.read(buffer)?, 0);
        for at in 0..count {
            let (before, byte) = (std::mem::replace(&mut self.last, buffer[at]), buffer[at]);
            buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
            kept += usize::from([before, byte] != *b"\r\n");
        }
        self.has_ended = count == 0;
        if kept == 0 && !self.has_ended { self.read(buffer) } else { Ok(kept) }
    }
}
