//! The rows of a stream of text, with their line numbers.

use std::collections::VecDeque;
use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder};

use super::{Row, decode};

/// Reads the rows that are not blank. A space as delimiter stands for any run of spaces.
pub struct Rows<R> {
    pub(super) delimiter: u8,
    /// How many rows of empty cells the last read passed over. Empty lines are no rows.
    pub passed_over: usize,
    reader: csv::Reader<LineStarts<R>>,
    raw: ByteRecord,
}

impl<R: Read> Rows<R> {
    /// `text` is UTF-8 or Windows-1252.
    pub fn new(text: R, delimiter: u8) -> Self {
        let lines = LineStarts { text, starts: VecDeque::new(), offset: 0, line: 1, last: b'\n' };
        let mut builder = ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        Self {
            delimiter,
            passed_over: 0,
            reader: builder.from_reader(lines),
            raw: ByteRecord::new(),
        }
    }

    /// Puts the next row in `row`, whose memory it reuses, and says whether there was one.
    pub fn read(&mut self, row: &mut Row) -> Result<bool, String> {
        self.passed_over = 0;
        loop {
            let start = self.reader.position().byte();
            let has_row =
                self.reader.read_byte_record(&mut self.raw).map_err(|it| it.to_string())?;
            row.line = self.reader.get_mut().line_from(start);
            let cells = self.raw.iter().filter(|cell| self.delimiter != b' ' || !cell.is_empty());
            row.cells.clear();
            cells.for_each(|cell| row.cells.push_field(&decode(cell)));
            if !has_row || row.cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(has_row);
            }
            // A line of spaces is an empty line, but `""` is a row of one empty cell.
            self.passed_over += usize::from(row.width() > 1 || row.cells.get(0) == Some(""));
        }
    }
}

impl Iterator for Rows<&[u8]> {
    type Item = Row;

    /// For a look at text in memory. It ends at the first fault, which [`Rows::read`] would name.
    fn next(&mut self) -> Option<Row> {
        let mut row = Row::default();
        self.read(&mut row).ok()?.then_some(row)
    }
}

/// Notes where the lines that are not empty start. The CSV reader's own count misses blank lines and
/// lone CRs.
struct LineStarts<R> {
    text: R,
    /// The offset and the number of each line that was read and not yet asked about.
    starts: VecDeque<(u64, usize)>,
    offset: u64,
    line: usize,
    last: u8,
}

impl<R> LineStarts<R> {
    /// The line of the first character from `offset` on that is no line break.
    fn line_from(&mut self, offset: u64) -> usize {
        while self.starts.pop_front_if(|start| start.0 < offset).is_some() {}
        self.starts.front().map_or(self.line, |start| start.1)
    }
}

impl<R: Read> Read for LineStarts<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(buffer)?;
        let mut last = self.last;
        for (&byte, offset) in buffer[..count].iter().zip(self.offset..) {
            match (last, byte) {
                (b'\r', b'\n') => {}
                (_, b'\r' | b'\n') => self.line += 1,
                (b'\r' | b'\n', _) => self.starts.push_back((offset, self.line)),
                _ => {}
            }
            last = byte;
        }
        (self.last, self.offset) = (last, self.offset + count as u64);
        Ok(count)
    }
}
