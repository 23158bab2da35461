//! How a CSV file is laid out, judged by its first rows. Where they leave doubt, it says so.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::ReadOptions;
use super::cells::{Kind, is_digits, readings};
use super::header::Top;
use crate::table::{DecimalMark, MOST_TITLE_ROWS, Row, Rows, quoted};

pub const SAMPLE_ROWS: usize = 1000;
/// Of those that fit equally well, the first wins: `1,5;2,5` is two numbers.
const DELIMITERS: [u8; 5] = *b"\t;|, ";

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
        let (mut reader, mut row, mut rows) = (Rows::new(start, delimiter), Row::default(), vec![]);
        while rows.len() < SAMPLE_ROWS && reader.read(&mut row)? {
            rows.push(if delimiter == b' ' { row.without_first("#") } else { row.clone() });
        }
        let kinds = kinds(&rows);
        if !kinds.contains(&Kind::Number) {
            let cause = match rows.is_empty() {
                true => "it is empty",
                false if start.contains(&0) => {
                    "it is not text; save it as CSV in UTF-8, or as .npy"
                }
                false => "it has no column of numbers",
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

    /// The decimal mark that most numbers in `columns` need.
    pub fn decimal_mark(&self, columns: &[usize]) -> Result<DecimalMark, String> {
        let (mut points, mut commas, mut doubt) = (0, 0, None);
        for (row, cell) in self.cells(columns) {
            match readings(cell) {
                [Some(_), None] => points += 1,
                [None, Some(_)] => commas += 1,
                // Only the countries that write semicolons group thousands with a point.
                [Some(_), Some(_)] if cell.contains(',') => doubt = doubt.or(Some((row, cell))),
                [Some(_), Some(_)] if cell.contains('.') && self.delimiter == b';' => {
                    doubt = doubt.or(Some((row, cell)));
                }
                _ => {}
            }
        }
        match doubt {
            Some((row, cell)) if points + commas == 0 => Err(row.fault(format!(
                "{} could be a fraction or thousands; add --decimal point or --decimal comma",
                quoted(cell)
            ))),
            _ if commas > points => Ok(DecimalMark::Comma),
            _ => Ok(DecimalMark::Point),
        }
    }

    fn cells<'a>(&'a self, columns: &'a [usize]) -> impl Iterator<Item = (&'a Row, &'a str)> {
        self.sample.iter().flat_map(|row| columns.iter().map(move |&at| (row, row.cell(at))))
    }

    /// `1,5` may be one fraction if a lone name is above it, or if another row is like `1,05`.
    fn check_split_numbers(&self, has_lone_title: bool) -> Result<(), String> {
        let is_padded = |row: &Row| row.cell(1).len() > 1 && row.cell(1).starts_with('0');
        let is_split = |row: &Row| row.width() <= 2 && is_digits(&row.cell(1).replace('e', ""));
        let is_pairs = self.delimiter == b',' && self.kinds.len() == 2;
        if is_pairs
            && self.sample.iter().all(is_split)
            && (has_lone_title || self.sample.iter().any(is_padded))
        {
            return Err(self.sample[0].fault(
                "this could be one number with a decimal comma, or two; \
                 add --decimal comma or --columns 1,2",
            ));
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
    let possible = DELIMITERS.into_iter().filter(|&delimiter| delimiter != b',' || has_commas);
    possible.min_by_key(|delimiter| Reverse(fit(delimiter))).unwrap_or(b',')
}

/// Judges by the rows with a number that have the most common width.
fn kinds(rows: &[Row]) -> Vec<Kind> {
    let has_number = |row: &&Row| row.cells().any(|cell| Kind::of(cell) == Kind::Number);
    let mut by_width = BTreeMap::<usize, Vec<&Row>>::new();
    rows.iter()
        .filter(has_number)
        .for_each(|row| by_width.entry(row.width()).or_default().push(row));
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
