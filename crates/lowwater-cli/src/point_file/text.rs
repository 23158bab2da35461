//! Points in a CSV file.

use std::io::{BufRead, BufReader, Read};

use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::cells::{Kind, ROUNDED, has_fraction, is_missing, is_rounded, is_spoilt_number};
use super::columns::{Names, Role};
use super::doubts::check_whole_numbers;
use super::layout::Layout;
use super::{CHOOSE, Coordinates, NotFinite, PointFile, ReadOptions};
use crate::table::{
    DecimalMark, Row, Rows, TOTAL, ends_with_sums, is_total_label, parse_real, quoted,
};

/// The layout is judged by this much text and then this many lines, since rows may be very long.
const SAMPLE_BYTES: u64 = 1 << 18;
const SAMPLE_LINES: usize = 64;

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
    let (mut values, mut ids, mut empty_rows) = (Vec::new(), StringRecord::new(), Vec::new());
    while rows.read(&mut row)? {
        if row.line >= layout.sample[0].line {
            // Under a title with no header, empty rows only set the title apart.
            let is_inside = !values.is_empty() || layout.header.is_some() || layout.title_rows == 0;
            for _ in (0..row.empty_rows_above).filter(|_| is_inside) {
                empty_rows.push(values.len() / reader.chosen.len());
                if rule == NotFinite::Keep {
                    values.extend(reader.chosen.iter().map(|_| f64::NAN));
                    reader.id.inspect(|_| ids.push_field(""));
                }
            }
            reader.check_shape(&row)?;
            for &column in &reader.chosen {
                values.push(reader.number(&row, column)?);
            }
            reader.id.inspect(|&column| ids.push_field(row.cell(column)));
            std::mem::swap(&mut row, &mut last);
        }
    }
    reader.check_total(&last, &values)?;
    if options.columns.is_empty() {
        check_whole_numbers(&values, &reader.names, &reader.chosen)?;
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
        // Numbers with units, as in `3.5 m`, are refused, and not left out as text.
        let cells = |at| layout.sample.iter().map(move |row| row.cell(at));
        let is_measure =
            |cell: &str| has_fraction(cell.trim_end_matches(|c: char| !c.is_numeric()));
        let has_units = |at| {
            cells(at).all(|cell| is_spoilt_number(cell) || is_missing(cell))
                && (names.role(at) == Role::Axis || cells(at).any(is_measure))
        };
        let kind = |at: usize| match layout.kinds.get(at) {
            Some(Kind::Text) if names.role(at) != Role::Id && has_units(at) => Kind::Number,
            kind => kind.copied().unwrap_or(Kind::Missing),
        };
        let plain = |wanted| -> Vec<usize> {
            let is_plain = |&at: &usize| match names.role(at) {
                _ if kind(at) != wanted => false,
                // An id with fractions is kept, to be refused.
                Role::Id => wanted == Kind::Number && cells(at).any(has_fraction),
                role => role != Role::Class,
            };
            (0..names.width).filter(is_plain).collect()
        };
        let (chosen, empty) = match &options.columns[..] {
            [] => (plain(Kind::Number), plain(Kind::Missing)),
            wanted => (names.find_all(wanted)?, Vec::new()),
        };
        let last_chosen = chosen.iter().max();
        let last_chosen =
            last_chosen.ok_or(format!("its only numbers are ids or labels; {CHOOSE}"))?;
        let last_number = (0..names.width).rfind(|&at| kind(at) == Kind::Number);
        let least_width = match layout.delimiter {
            // Between spaces, any missing cell moves those after it.
            b' ' => names.width,
            _ => 1 + last_number.unwrap_or(0).max(*last_chosen),
        };
        let named_ids =
            (0..names.width).filter(|&at| names.role(at) == Role::Id && kind(at) != Kind::Missing);
        let id = named_ids.chain(plain(Kind::Text)).find(|column| !chosen.contains(column));
        let mark = options.decimal.map_or_else(|| layout.decimal_mark(&chosen), Ok)?;
        Ok(Self { layout, names, chosen, least_width, empty, id, mark, rule })
    }

    fn check_shape(&self, row: &Row) -> Result<(), String> {
        row.check_shape(self.layout.delimiter, self.least_width..=self.names.width)?;
        let late = self.empty.iter().find(|&&at| Kind::of(row.cell(at)) == Kind::Number);
        let cause = || format!("but is empty in the first rows; {CHOOSE}");
        late.map_or(Ok(()), |&column| Err(self.fault(row, column, &cause())))
    }

    fn number(&self, row: &Row, column: usize) -> Result<f64, String> {
        let cell = row.cell(column);
        let missing = || is_missing(cell).then_some(f64::NAN);
        let cause = match parse_real(cell, self.mark).or_else(missing) {
            Some(value) if is_rounded(cell, value, self.mark) => ROUNDED,
            Some(value) if value.is_finite() || self.rule == NotFinite::Keep => return Ok(value),
            Some(_) => "but a tree needs finite coordinates",
            None if self.mark == DecimalMark::Comma => "which is not a number with a decimal comma",
            None if cell.contains(',') => "which is not a number with a decimal point",
            None => "which is not a number",
        };
        Err(self.fault(row, column, cause))
    }

    fn fault(&self, row: &Row, column: usize, cause: &str) -> String {
        let cell = row.cell(column);
        let content = if cell.is_empty() { "no value".into() } else { quoted(cell) };
        row.fault(format!("column {:.60} has {content}, {cause}", self.names.of(column)))
    }

    fn check_total(&self, last: &Row, values: &[f64]) -> Result<(), String> {
        let sample = &self.layout.sample;
        let is_label = |(column, cell)| {
            is_total_label(cell) && sample.iter().filter(|row| row.cell(column) == cell).count() < 2
        };
        if last.cells().enumerate().any(is_label) || ends_with_sums(values, self.chosen.len()) {
            return Err(last.fault(TOTAL));
        }
        Ok(())
    }
}
