//! Tells titles, the header and the first row of data apart.

use super::TELLING_ROWS;
use super::cells::{Kind, is_spoilt_number};
use super::columns::Role;
use crate::table::{MOST_TITLE_ROWS, Row, is_digits};

/// The first rows of a file.
pub struct Top<'a> {
    rows: &'a [Row],
    /// The columns of numbers.
    numeric: Vec<usize>,
    /// The width that a header must have, where spaces would make one of any title.
    spaced_width: Option<usize>,
}

impl<'a> Top<'a> {
    pub fn new(rows: &'a [Row], kinds: &[Kind], delimiter: u8) -> Self {
        let numeric = (0..kinds.len()).filter(|&at| kinds[at] == Kind::Number).collect();
        Self { rows, numeric, spaced_width: (delimiter == b' ').then_some(kinds.len()) }
    }

    /// The indices of the header, if there is one, and of the first row of data.
    pub fn divide(&self, has_header: Option<bool>) -> Result<(Option<usize>, usize), String> {
        let top = &self.rows[..self.rows.len().min(MOST_TITLE_ROWS + 2)];
        let is_whole = |row: &Row| self.count(row, Kind::Number) == self.numeric.len();
        let top = &top[..top.iter().position(is_whole).map_or(top.len(), |whole| whole + 1)];
        let last = top.iter().rposition(|row| has_header != Some(false) && self.has_names(row));
        let (header, first_data) = match last {
            Some(last @ 1..) if self.is_header_above(&top[last - 1], &top[last]) => {
                (Some(last - 1), last + usize::from(is_units(&top[last])))
            }
            Some(last) => (Some(last), last + 1),
            None => {
                let first = top.iter().position(|row| self.is_data(row));
                let first = first.ok_or(format!("its first {} rows have no numbers", top.len()))?;
                let is_header = has_header.map_or_else(|| self.has_numbers_as_names(first), Ok)?;
                (is_header.then_some(first), first + usize::from(is_header))
            }
        };
        let titles = &self.rows[..header.unwrap_or(first_data)];
        let cause = "this row of numbers is above the header, or has another separator";
        let lost = titles.iter().find(|row| self.count(row, Kind::Number) > 1 || is_numbers(row));
        lost.map_or(Ok((header, first_data)), |row| Err(row.fault(cause)))
    }

    /// The row's filled cells in the columns of numbers.
    fn cells(&self, row: &'a Row) -> impl Iterator<Item = &'a str> {
        self.numeric.iter().map(|&at| row.cell(at)).filter(|cell| !cell.is_empty())
    }

    fn count(&self, row: &Row, kind: Kind) -> usize {
        self.cells(row).filter(|cell| Kind::of(cell) == kind).count()
    }

    /// A row whose numbers are all missing or mistyped is still data, and must not vanish.
    fn is_data(&self, row: &Row) -> bool {
        let is_lost = |cell: &str| Kind::of(cell) == Kind::Missing || is_spoilt_number(cell);
        let filled = self.cells(row).count();
        let is_title = row.width() == 1 && self.numeric != [0];
        self.count(row, Kind::Number) > 0
            || (filled > 0 && !is_title && self.cells(row).all(is_lost))
    }

    fn has_names(&self, row: &Row) -> bool {
        let filled = row.cells().filter(|cell| !cell.is_empty()).count();
        !self.is_data(row)
            && self.count(row, Kind::Text) > 0
            && (filled > 1 || self.numeric.len() == 1)
            && self.spaced_width.is_none_or(|width| row.width() == width)
    }

    /// Whether the first of two rows of text is the header, and not a title.
    fn is_header_above(&self, first: &Row, second: &Row) -> bool {
        let is_known =
            |row: &Row| row.cells().any(|name| Role::of(name) == Role::Axis || is_heading(name));
        self.has_names(first)
            && self.count(first, Kind::Text) == self.numeric.len()
            && (is_units(second) || (is_known(first) && !is_known(second)))
    }

    /// Whether a row with numbers is a header, such as pandas' `,0,1` or `name,2023,2024`.
    fn has_numbers_as_names(&self, at: usize) -> Result<bool, String> {
        let (row, rest) = (&self.rows[at], &self.rows[at + 1..]);
        let numbers = self.cells(row).filter(|cell| Kind::of(cell) == Kind::Number);
        let names: Option<Vec<u32>> = numbers.map(|cell| cell.parse().ok()).collect();
        let Some(names) = names.filter(|names| !names.is_empty()) else { return Ok(false) };
        let is_own_heading =
            |(column, cell)| is_heading(cell) && rest.iter().all(|it| it.cell(column) != cell);
        let are_positions = names.iter().copied().eq(0..names.len() as u32);
        let is_word = |cell: &str| Kind::of(cell) == Kind::Text && !is_spoilt_number(cell);
        if row.cells().enumerate().any(is_own_heading)
            || are_positions && (row.cell(0).is_empty() || self.cells(row).any(is_word))
        {
            return Ok(true);
        }
        // What sets a row apart is that most of the numbers beneath it are not of its kind.
        let stands_out = |is_alike: &dyn Fn(&str) -> bool| {
            let beneath = || rest.iter().flat_map(|row| self.cells(row));
            2 * beneath().filter(|cell| is_alike(cell)).count() < beneath().count()
        };
        let is_year = |cell: &str| cell.parse().is_ok_and(|year| (1800..2200).contains(&year));
        let are_years = names.len() > 1 && self.cells(row).all(is_year) && stands_out(&is_year);
        let leads_fractions = stands_out(&|cell| is_digits(cell.trim_start_matches('-')));
        let is_telling = leads_fractions && rest.len() >= TELLING_ROWS;
        // Such as wavelengths or ages.
        let is_scale = is_telling && names.len() > 2 && names.is_sorted_by(|a, b| a < b);
        let may_be_positions = names.len() > 2 || is_telling || leads_fractions && names.len() > 1;
        if are_positions && is_telling && names.len() > 1 {
            Ok(true)
        } else if are_positions && may_be_positions || are_years || is_scale {
            Err(row.fault("this could be a point or a header; add --header yes or --header no"))
        } else {
            Ok(false)
        }
    }
}

/// Whether a cell names an id or a class. `id_7` is no such name, but an id.
fn is_heading(cell: &str) -> bool {
    matches!(Role::of(cell), Role::Id | Role::Class) || cell.eq_ignore_ascii_case("name")
}

/// Several numbers and nothing else, whatever parts them.
fn is_numbers(row: &Row) -> bool {
    let words =
        || row.cells().flat_map(|cell| cell.split([' ', '\t', ';', '|'])).filter(|w| !w.is_empty());
    let is_number =
        |word: &str| word.split_terminator(',').all(|part| Kind::of(part) == Kind::Number);
    words().all(is_number) && words().flat_map(|word| word.split_terminator(',')).count() > 1
}

/// `[m]`, `(kg)`, or a unit that repeats, which names do not.
fn is_units(row: &Row) -> bool {
    let cells: Vec<_> = row.cells().filter(|cell| !["", "-"].contains(cell)).collect();
    cells.iter().all(|cell| cell.starts_with(['[', '('])) || cells.windows(2).any(|w| w[0] == w[1])
}
