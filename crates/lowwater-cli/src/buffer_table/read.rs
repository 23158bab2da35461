//! From text to buffers.

use std::ops::Range;

use lowwater::arena::{Buffer, Gap, Pool, Problem};

use super::BufferTable;
use super::columns::{Columns, Field};
use crate::table::{
    MOST_TITLE_ROWS, Row, Table, ends_with_sums, is_total_label, parse_integer, parse_size, quoted,
};

const MOST_BUFFERS: usize = 1_000_000;
/// The output has every column in every row, however short the input's rows are.
const MOST_COLUMNS: usize = 1000;

impl BufferTable {
    /// Reads the buffers for `pools`. The error names the line and the cause.
    pub fn read(text: &str, pools: Vec<Pool>) -> Result<Self, String> {
        let known_columns = |row: &Row| row.cells().filter_map(Field::named).count();
        let rows = MOST_TITLE_ROWS + 1;
        let mut table = Table::open(text, known_columns)?.ok_or(format!(
            "its first {rows} rows have no header that names the columns id, lower, upper and size"
        ))?;
        if table.header.cells().skip(MOST_COLUMNS).any(|name| !name.is_empty()) {
            return Err(table.header.fault(format!("the limit is {MOST_COLUMNS} columns")));
        }
        let mut columns = Columns::new(&table.header)?;
        let has_decimal_point = table.has_decimal_point();
        let (mut buffers, mut lines, mut other_cells) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(row) = table.next_row()? {
            if buffers.len() == MOST_BUFFERS {
                return Err(row.fault(format!("the limit is {MOST_BUFFERS} buffers")));
            }
            let cells = Cells { row: &row, columns: &columns, has_decimal_point };
            buffers.push(cells.buffer(&pools)?);
            lines.push(row.line);
            other_cells.push(columns.take_others(&row));
        }
        if let Some(line) = lines.last().filter(|_| ends_with_total(&buffers)) {
            return Err(format!(
                "line {line}: this row adds up the others; delete it, or move it up if it is a buffer"
            ));
        }
        let problem = Problem { buffers, pools };
        problem.check().map_err(|fault| format!("line {}: {fault}", lines[fault.buffer]))?;
        Ok(Self { problem, lines, title_rows: table.title_rows, columns, other_cells })
    }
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
    has_decimal_point: bool,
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
            hint: self.integer(Field::Hint)?.and_then(|hint| hint.try_into().ok()),
            gaps: self.text(Field::Gaps).split_whitespace().map(gap).collect::<Result<_, _>>()?,
            pool: self.pool(pools)?,
            ..Buffer::new(self.text(Field::Id), lifespan, size)
        })
    }

    fn text(&self, field: Field) -> &str {
        self.columns.find(field).map_or("", |(position, _)| self.row.cell(position))
    }

    fn fault(&self, field: Field, cause: &str) -> String {
        let (name, text) =
            (self.columns.find(field).map_or("", |(_, name)| name), self.text(field));
        if text.is_empty() {
            return self.row.fault(format!("{name} {cause}"));
        }
        self.row.fault(format!("{name} {} {cause}", quoted(text)))
    }

    fn integer(&self, field: Field) -> Result<Option<i64>, String> {
        let text = Some(self.text(field)).filter(|text| !text.is_empty());
        let parsed = text.map(|text| parse_integer(text, self.has_decimal_point));
        parsed.transpose().map_err(|cause| self.fault(field, cause))
    }

    fn required(&self, field: Field) -> Result<i64, String> {
        self.integer(field)?.ok_or_else(|| self.fault(field, "is empty"))
    }

    fn bytes(&self, field: Field) -> Result<Option<u64>, String> {
        let text = self.text(field);
        if text.ends_with('B') {
            let size = parse_size(text, self.has_decimal_point);
            return size.map(Some).map_err(|cause| self.fault(field, cause));
        }
        let count = self.integer(field)?.map(u64::try_from);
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
