//! Points in a CSV file.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::cells::{Kind, TELLING_ROWS, is_digits, is_missing, quoted};
use super::columns::Names;
use super::layout::{Layout, SAMPLE_ROWS};
use super::{Coordinates, Ids, NotFinite, PointFile, ReadOptions};
use crate::table::{DecimalMark, Row, Rows, parse_real};

/// The layout is judged by this much text and then this many lines, since rows may be very long.
const SAMPLE_BYTES: u64 = 1 << 18;
const SAMPLE_LINES: usize = 64;
/// Fewer rows than this do not show that a column is an id.
const ID_ROWS: usize = 3;
const TOTALS: [&str; 5] = ["total", "grand total", "sum", "mean", "average"];

/// Every row beneath the header becomes a point, or is refused with its line.
pub fn read(file: impl Read, options: &ReadOptions, rule: NotFinite) -> Result<PointFile, String> {
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let (mut text, mut start) = (BufReader::new(decoded), Vec::new());
    let sampled = text.by_ref().take(SAMPLE_BYTES).read_to_end(&mut start);
    let mut finish_line = |_| text.read_until(b'\n', &mut start).map(drop);
    sampled
        .and_then(|_| (0..SAMPLE_LINES).try_for_each(&mut finish_line))
        .map_err(|error| error.to_string())?;
    let layout = Layout::of(&start, options)?;
    let reader = Reader::new(&layout, options, rule)?;

    let mut rows = Rows::new(start.as_slice().chain(text), layout.delimiter);
    let (mut row, mut last) = (Row::default(), Row::default());
    let (mut values, mut ids, mut empty_rows) = (Vec::new(), Ids::default(), 0);
    while rows.read(&mut row)? {
        if row.line >= layout.sample[0].line {
            empty_rows += rows.passed_over;
            reader.check_shape(&row)?;
            for &column in &reader.chosen {
                values.push(reader.number(&row, column)?);
            }
            reader.id.inspect(|&column| ids.push(row.cell(column)));
            std::mem::swap(&mut row, &mut last);
        }
    }
    reader.check_total(&last)?;
    if options.columns.is_empty() {
        reader.check_for_ids(&values)?;
    }
    let (columns, left_out) = reader.names.divide(&reader.chosen);
    let (coordinates, ids) = (Coordinates::Double(values), reader.id.map(|_| ids));
    Ok(PointFile { coordinates, columns, left_out, ids, title_rows: layout.title_rows, empty_rows })
}

struct Reader<'a> {
    layout: &'a Layout,
    names: Names<'a>,
    /// The coordinates' columns.
    chosen: Vec<usize>,
    /// A row with fewer cells lacks a number, and those after it may have moved.
    least_width: usize,
    /// Columns that were left out only because the sample had nothing in them.
    empty: Vec<usize>,
    id: Option<usize>,
    mark: DecimalMark,
    rule: NotFinite,
}

impl<'a> Reader<'a> {
    fn new(layout: &'a Layout, options: &ReadOptions, rule: NotFinite) -> Result<Self, String> {
        let header = layout.header.as_ref();
        let names = Names { header, width: header.map_or(layout.kinds.len(), Row::width) };
        let kind = |column: usize| layout.kinds.get(column).copied().unwrap_or(Kind::Missing);
        let plain = |wanted| -> Vec<usize> {
            let is_plain =
                |&at: &usize| kind(at) == wanted && !names.is_id(at) && !names.is_label(at);
            (0..names.width).filter(is_plain).collect()
        };
        let (chosen, empty) = match &options.columns[..] {
            [] => (plain(Kind::Number), plain(Kind::Missing)),
            wanted => (names.find_all(wanted)?, Vec::new()),
        };
        let last_chosen = chosen.iter().max().ok_or(
            "its only numbers are ids or labels, by their names; \
             choose the coordinates with --columns",
        )?;
        let last_number = (0..names.width).rfind(|&at| kind(at) == Kind::Number);
        let least_width = 1 + last_number.unwrap_or(0).max(*last_chosen);
        let named_ids = (0..names.width).filter(|&at| names.is_id(at) && kind(at) != Kind::Missing);
        let id = named_ids.chain(plain(Kind::Text)).find(|column| !chosen.contains(column));
        let mark = options.decimal.map_or_else(|| layout.decimal_mark(&chosen), Ok)?;
        Ok(Self { layout, names, chosen, least_width, empty, id, mark, rule })
    }

    fn check_shape(&self, row: &Row) -> Result<(), String> {
        let (count, width) = (row.width(), self.names.width);
        row.check_quotes(self.layout.delimiter, width)?;
        // Between spaces, a missing cell moves those after it.
        let least = if self.layout.delimiter == b' ' { width } else { self.least_width };
        if count < least || (width..count).any(|column| !row.cell(column).is_empty()) {
            let others = if self.names.header.is_some() { "the header has" } else { "others have" };
            let plural = if count == 1 { "" } else { "s" };
            return Err(row.fault(format!("it has {count} cell{plural}, but {others} {width}")));
        }
        match self.empty.iter().find(|&&column| Kind::of(row.cell(column)) == Kind::Number) {
            Some(&column) => Err(self.fault(
                row,
                column,
                "but is empty in the first rows; choose the coordinates with --columns",
            )),
            None => Ok(()),
        }
    }

    fn number(&self, row: &Row, column: usize) -> Result<f64, String> {
        let cell = row.cell(column);
        match parse_real(cell, self.mark).or_else(|| is_missing(cell).then_some(f64::NAN)) {
            Some(value) if value.is_finite() || self.rule == NotFinite::Keep => Ok(value),
            Some(_) => Err(self.fault(row, column, "but a tree needs finite coordinates")),
            None if self.mark == DecimalMark::Comma => {
                Err(self.fault(row, column, "which is not a number with a decimal comma"))
            }
            None if cell.contains(',') => {
                Err(self.fault(row, column, "which is not a number with a decimal point"))
            }
            None => Err(self.fault(row, column, "which is not a number")),
        }
    }

    fn fault(&self, row: &Row, column: usize, cause: &str) -> String {
        let cell = row.cell(column);
        let content = if cell.is_empty() { "no value".into() } else { quoted(cell) };
        row.fault(format!("column {:.60} has {content}, {cause}", self.names.of(column)))
    }

    fn check_total(&self, last: &Row) -> Result<(), String> {
        let first = last.cell(0).trim_end_matches(':').to_lowercase();
        let is_alone = self.layout.sample.iter().filter(|r| r.cell(0) == last.cell(0)).count() < 2;
        if TOTALS.contains(&first.as_str()) && is_alone {
            return Err(last.fault("this row sums up the others; delete it, or rename it"));
        }
        Ok(())
    }

    /// An id that no name gives away would outweigh the real coordinates.
    fn check_for_ids(&self, values: &[f64]) -> Result<(), String> {
        let width = self.chosen.len();
        if width < 2 || values.len() < ID_ROWS * width {
            return Ok(());
        }
        let column = |at: usize| values[at..].iter().step_by(width);
        let is_written_whole =
            |at: usize| self.layout.sample.iter().all(|row| is_digits(row.cell(self.chosen[at])));
        let counts_rows = |at| column(at).zip(column(at).skip(1)).all(|(a, b)| b - a == 1.0);
        let is_distinct = |at| {
            let mut seen = HashSet::new();
            column(at).take(SAMPLE_ROWS).all(|value| seen.insert(value.to_bits()))
        };
        let is_telling = values.len() >= TELLING_ROWS * width;
        let leads_fractions =
            |at| at == 0 && is_telling && !(1..width).any(is_written_whole) && is_distinct(at);
        let is_suspect = |&at: &usize| {
            !self.names.is_axis(self.chosen[at])
                && is_written_whole(at)
                && (counts_rows(at) || leads_fractions(at))
        };
        match (0..width).find(is_suspect) {
            Some(at) if !(0..width).all(counts_rows) => Err(format!(
                "column {:.60} has a different whole number in each row, and may be an id; \
                 choose the coordinates with --columns, by name or by position from 1",
                self.names.of(self.chosen[at])
            )),
            _ => Ok(()),
        }
    }
}
