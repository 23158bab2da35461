//! How a CSV file is laid out, judged by its first rows. Where they leave doubt, it says so.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cells::{Kind, readings};
use super::header::Top;
use super::{ReadOptions, SAMPLE_ROWS};
use crate::table::{DELIMITERS, DecimalMark, MOST_TITLE_ROWS, Row, Rows, is_digits, quoted};

pub struct Layout {
    pub delimiter: u8,
    pub title_rows: usize,
    pub header: Option<Row>,
    /// The first rows of data.
    pub sample: Vec<Row>,
    /// What most of each column's cells hold.
    pub kinds: Vec<Kind>,
}

impl Layout {
    /// `start` is the first whole lines of the file.
    pub fn of(start: &[u8], options: &ReadOptions) -> Result<Self, String> {
        let delimiter = delimiter(start, options.decimal);
        // NumPy starts its header with `#`.
        let unmarked = |row: Row| if delimiter == b' ' { row.without_first("#") } else { row };
        let mut rows: Vec<_> =
            Rows::new(start, delimiter).take(SAMPLE_ROWS).map(unmarked).collect();
        let kinds = kinds(&rows);
        if !kinds.contains(&Kind::Number) {
            let cause = match &rows[..] {
                [] => "it is empty",
                _ if start.contains(&0) => "it is not text; save it as CSV in UTF-8, or as .npy",
                _ => "it has no column of numbers",
            };
            return Err(format!("there are no points: {cause}"));
        }
        let (header, first_data) = Top::new(&rows, &kinds, delimiter).divide(options.header)?;
        let sample = rows.split_off(first_data);
        rows.iter().try_for_each(|row| row.check_quotes(delimiter, kinds.len()))?;
        if sample.is_empty() {
            return Err("there are no points: it has only a header".into());
        }
        let header = header.map(|at| rows.remove(at));
        let layout = Self { delimiter, title_rows: rows.len(), header, sample, kinds };
        if layout.header.is_none() && options.columns.is_empty() {
            layout.check_split_numbers(rows.last().is_some_and(|row| row.width() == 1))?;
        }
        Ok(layout)
    }

    /// The decimal mark of the first number in `columns` that has only one reading.
    pub fn decimal_mark(&self, columns: &[usize]) -> Result<DecimalMark, String> {
        // Only the countries that write semicolons group thousands with a point.
        let groupers = if self.delimiter == b';' { &[',', '.'][..] } else { &[','] };
        let mut doubt = None;
        for row in &self.sample {
            for cell in columns.iter().map(|&at| row.cell(at)) {
                match readings(cell) {
                    [Some(_), None] => return Ok(DecimalMark::Point),
                    [None, Some(_)] => return Ok(DecimalMark::Comma),
                    [Some(_), _] if cell.contains(groupers) => doubt = doubt.or(Some((row, cell))),
                    _ => {}
                }
            }
        }
        let cause = "could be a fraction or thousands; add --decimal point or --decimal comma";
        doubt.map_or(Ok(DecimalMark::Point), |(row, cell)| {
            Err(row.fault(quoted(cell) + " " + cause))
        })
    }

    /// `1,5` may be one fraction if a lone name is above it, or if another row is like `1,05`.
    fn check_split_numbers(&self, has_lone_title: bool) -> Result<(), String> {
        let is_padded = |row: &Row| row.cell(1).len() > 1 && row.cell(1).starts_with('0');
        let is_split = |row: &Row| row.width() <= 2 && is_digits(&row.cell(1).replace('e', ""));
        let are_split = self.kinds.len() == 2 && self.sample.iter().all(is_split);
        if self.delimiter == b','
            && are_split
            && (has_lone_title || self.sample.iter().any(is_padded))
        {
            let cause = "this could be one number or two; add --decimal comma or --columns 1,2";
            return Err(self.sample[0].fault(cause));
        }
        Ok(())
    }
}

/// The one that gives the most rows of only numbers, and then the most numbers.
fn delimiter(start: &[u8], mark: Option<DecimalMark>) -> u8 {
    let fit = |&delimiter: &u8| {
        let (mut pure_rows, mut numbers) = (0, 0);
        for row in Rows::new(start, delimiter).take(2 * MOST_TITLE_ROWS) {
            // `1,` is half of `1, 2`.
            let is_number = |cell: &&str| Kind::of(cell) == Kind::Number && !cell.ends_with(',');
            let own = row.cells().filter(is_number).count();
            let filled = row.cells().filter(|cell| Kind::of(cell) != Kind::Missing).count();
            pure_rows += usize::from(own > 1 && own == filled);
            numbers += own;
        }
        // Text has spaces, and numbers between them.
        (pure_rows, if delimiter == b' ' { numbers / 2 } else { numbers })
    };
    // Numbers with a decimal comma have commas between them only in quotes.
    let has_commas = mark != Some(DecimalMark::Comma) || start.contains(&b'"');
    let possible =
        DELIMITERS.into_iter().chain([b' ']).filter(|&delimiter| delimiter != b',' || has_commas);
    possible.min_by_key(|delimiter| Reverse(fit(delimiter))).unwrap_or(b',')
}

/// Judges by the rows with a number that have the most common width.
fn kinds(rows: &[Row]) -> Vec<Kind> {
    let has_number = |row: &&Row| row.cells().any(|cell| Kind::of(cell) == Kind::Number);
    let mut by_width = BTreeMap::<usize, Vec<&Row>>::new();
    for row in rows.iter().filter(has_number) {
        by_width.entry(row.width()).or_default().push(row);
    }
    let common = by_width.into_iter().max_by_key(|(_, rows)| (rows.len(), Reverse(rows[0].line)));
    let (width, rows) = common.unwrap_or_default();
    let kind = |column| {
        let count = |kind| rows.iter().filter(|row| Kind::of(row.cell(column)) == kind).count();
        match (count(Kind::Number), count(Kind::Text)) {
            (0, 0) => Kind::Missing,
            (numbers, texts) if numbers >= texts => Kind::Number,
            _ => Kind::Text,
        }
    };
    (0..width).map(kind).collect()
}
