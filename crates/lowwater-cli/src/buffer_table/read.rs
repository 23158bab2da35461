//! From text to buffers.

use std::cmp::Reverse;
use std::ops::Range;

use lowwater::arena::{Buffer, Gap, Pool, Problem};

use super::BufferTable;
use super::columns::{Columns, Field};
use crate::table::{
    DELIMITERS, MOST_TITLE_ROWS, Row, Rows, TOTAL, ends_with_sums, is_total_label, parse_integer,
    quoted,
};

const MOST_BUFFERS: usize = 1_000_000;
/// The output has every column in every row, however short the input's rows are.
const MOST_COLUMNS: usize = 1000;

impl BufferTable {
    /// Reads the buffers for `pools`. The error names the line and the cause.
    pub fn read(text: &[u8], pools: Vec<Pool>) -> Result<Self, String> {
        let (delimiter, title_rows, header) = find_header(text)?;
        let mut unread = Rows::new(text, delimiter);
        if let Some(row) = unread.by_ref().take(title_rows).find(Row::has_numbers) {
            return Err(row.fault("this row of numbers is above the header"));
        }
        if header.cells().skip(MOST_COLUMNS).any(|name| !name.is_empty()) {
            return Err(header.fault(format!("the limit is {MOST_COLUMNS} columns")));
        }
        let width = header.width();
        header.check_quotes(delimiter, width)?;
        let mut columns = Columns::new(&header)?;
        let (mut buffers, mut rows) = (Vec::new(), Vec::new());
        for row in unread.skip(1) {
            if rows.len() == MOST_BUFFERS {
                return Err(row.fault(format!("the limit is {MOST_BUFFERS} buffers")));
            }
            row.check_shape(delimiter, 0..=width)?;
            let cells = Cells { row: &row, columns: &columns, has_point: delimiter == b',' };
            buffers.push(cells.buffer(&pools)?);
            columns.add_unnamed(&row);
            rows.push(row);
        }
        if let Some(row) = rows.last().filter(|_| ends_with_total(&buffers)) {
            return Err(row.fault(TOTAL));
        }
        let problem = Problem { buffers, pools };
        problem.check().map_err(|fault| rows[fault.buffer].fault(fault))?;
        Ok(Self { problem, rows, title_rows, columns })
    }
}

/// The earliest row that names the most known columns, after its delimiter and its position.
fn find_header(text: &[u8]) -> Result<(u8, usize, Row), String> {
    let most = MOST_TITLE_ROWS + 1;
    let known = |row: &Row| row.cells().filter_map(Field::named).count();
    let top = |delimiter| Rows::new(text, delimiter).take(most).enumerate();
    let all = DELIMITERS.into_iter().flat_map(|it| top(it).map(move |(at, row)| (it, at, row)));
    let best = all.max_by_key(|(_, at, row)| (known(row), Reverse(*at)));
    best.filter(|(.., row)| known(row) > 0).ok_or(format!(
        "its first {most} rows have no header that names the columns id, lower, upper and size"
    ))
}

fn ends_with_total(buffers: &[Buffer]) -> bool {
    let [others @ .., last] = buffers else { return false };
    // A concatenation is as large as its parts, so the size alone shows nothing.
    let is_sum = others.iter().map(|it| u128::from(it.size)).sum::<u128>() == last.size.into();
    let row = |it: &Buffer| [it.lifespan.start as f64, it.lifespan.end as f64, it.size as f64];
    let are_all_sums = || ends_with_sums(&Vec::from_iter(buffers.iter().flat_map(row)), 3);
    others.len() > 1 && is_sum && (is_total_label(&last.name) || are_all_sums())
}

struct Cells<'a> {
    row: &'a Row,
    columns: &'a Columns,
    /// Where commas part the cells, they cannot be the decimal mark.
    has_point: bool,
}

impl Cells<'_> {
    fn buffer(&self, pools: &[Pool]) -> Result<Buffer, String> {
        let (lower, upper) = (self.required(Field::Lower)?, self.required(Field::Upper)?);
        let lifespan =
            self.times(lower, upper).map_err(|cause| self.fault(Field::Upper, &cause))?;
        let size = self.bytes(Field::Size)?.ok_or_else(|| self.fault(Field::Size, "is empty"))?;
        let gap = |text| self.gap(text).map_err(|cause| self.fault(Field::Gaps, &cause));
        Ok(Buffer {
            alignment: self.bytes(Field::Alignment)?.unwrap_or(1),
            offset: self.bytes(Field::Offset)?,
            hint: self.integer(Field::Hint, true)?.and_then(|hint| hint.try_into().ok()),
            gaps: self.text(Field::Gaps).split_whitespace().map(gap).collect::<Result<_, _>>()?,
            pool: self.pool(pools)?,
            ..Buffer::new(self.text(Field::Id), lifespan, size)
        })
    }

    fn text(&self, field: Field) -> &str {
        self.columns.find(field).map_or("", |(position, _)| self.row.cell(position))
    }

    fn fault(&self, field: Field, cause: &str) -> String {
        let name = self.columns.find(field).map_or("", |(_, name)| name);
        match self.text(field) {
            "" => self.row.fault(format!("{name} {cause}")),
            text => self.row.fault(format!("{name} {} {cause}", quoted(text))),
        }
    }

    fn integer(&self, field: Field, is_size: bool) -> Result<Option<i64>, String> {
        let text = Some(self.text(field)).filter(|text| !text.is_empty());
        let parsed = text.map(|text| parse_integer(text, is_size, self.has_point));
        parsed.transpose().map_err(|cause| self.fault(field, cause))
    }

    fn required(&self, field: Field) -> Result<i64, String> {
        self.integer(field, false)?.ok_or_else(|| self.fault(field, "is empty"))
    }

    fn bytes(&self, field: Field) -> Result<Option<u64>, String> {
        let count = self.integer(field, true)?.map(u64::try_from);
        count.transpose().map_err(|_| self.fault(field, "is negative"))
    }

    fn times(&self, lower: i64, upper: i64) -> Result<Range<i64>, String> {
        if upper < lower {
            return Err(format!("ends before it starts at {lower}"));
        }
        Ok(lower..upper.checked_add(self.columns.is_inclusive().into()).ok_or("is too large")?)
    }

    fn gap(&self, text: &str) -> Result<Gap, String> {
        let (times, window) = text.split_once('@').map_or((text, None), |(t, w)| (t, Some(w)));
        let parse = || {
            // The first character may be a sign.
            let dash = times.get(1..)?.find('-')? + 1;
            let window = match window.map(|window| window.split_once(':')) {
                Some(bounds) => Some(bounds?.0.parse().ok()?..bounds?.1.parse().ok()?),
                None => None,
            };
            Some((times[..dash].parse().ok()?, times[dash + 1..].parse().ok()?, window))
        };
        let (lower, upper, window) = parse().ok_or("is not a list such as 2-5 7-9@0:16")?;
        let lifespan = self.times(lower, upper).map_err(|cause| format!("has one that {cause}"))?;
        Ok(Gap { lifespan, window })
    }

    fn pool(&self, pools: &[Pool]) -> Result<Option<usize>, String> {
        let name = self.text(Field::Pool);
        if name.is_empty() {
            return Ok(None);
        }
        let index = pools.iter().position(|pool| pool.name.eq_ignore_ascii_case(name));
        index
            .map(Some)
            .ok_or_else(|| self.fault(Field::Pool, "is not declared; add --pool NAME=SIZE"))
    }
}
