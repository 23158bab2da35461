//! Columns' names, and what they say.

use crate::table::Row;

const ID_WORDS: [&str; 13] = [
    "id", "index", "idx", "row", "rowid", "rownames", "key", "no", "nr", "fid", "objectid", "uid",
    "name",
];
const LABEL_WORDS: [&str; 6] = ["label", "labels", "class", "cluster", "target", "category"];
/// A message lists this many names.
const LISTED: usize = 12;

/// The columns of a table, which has a header or only positions.
pub struct Names<'a> {
    pub header: Option<&'a Row>,
    pub width: usize,
}

impl Names<'_> {
    /// NumPy starts its header with `#`.
    fn given(&self, column: usize) -> &str {
        let cell = self.header.map_or("", |header| header.cell(column));
        cell.strip_prefix('#').map(str::trim).filter(|rest| !rest.is_empty()).unwrap_or(cell)
    }

    /// A column's name, or else its position from 1.
    pub fn of(&self, column: usize) -> String {
        match self.given(column) {
            "" => (column + 1).to_string(),
            name => name.into(),
        }
    }

    /// The names of `chosen`, and those of the others.
    pub fn divide(&self, chosen: &[usize]) -> (Vec<String>, Vec<String>) {
        let mut is_other = vec![true; self.width];
        chosen.iter().for_each(|&column| is_other[column] = false);
        let others = (0..self.width).filter(|&column| is_other[column]);
        (chosen.iter().map(|&at| self.of(at)).collect(), others.map(|at| self.of(at)).collect())
    }

    /// Whether the header says that the column identifies rows. pandas and R leave its name out.
    pub fn is_id(&self, column: usize) -> bool {
        let name = self.given(column);
        let is_unnamed_first = self.header.is_some() && column == 0 && name.is_empty();
        (is_unnamed_first || is_id_name(name)) && !self.is_axis(column)
    }

    /// Whether the header says that the column holds classes.
    pub fn is_label(&self, column: usize) -> bool {
        LABEL_WORDS.contains(&self.given(column).to_lowercase().as_str())
    }

    /// Whether the header says that the column is a coordinate. `row` is one beside `col`.
    pub fn is_axis(&self, column: usize) -> bool {
        let is = |at, name: &str| self.given(at).eq_ignore_ascii_case(name);
        let is_col = |at| is(at, "col") || is(at, "column");
        is_axis_name(self.given(column))
            || is_col(column)
            || (is(column, "row") && (0..self.width).any(is_col))
    }

    /// The columns that `--columns` lists.
    pub fn find_all(&self, wanted: &[String]) -> Result<Vec<usize>, String> {
        let (mut chosen, mut is_chosen) = (Vec::new(), vec![false; self.width]);
        for item in wanted {
            for column in self.find(item.trim())? {
                if std::mem::replace(&mut is_chosen[column], true) {
                    return Err(format!("--columns has column {} twice", self.of(column)));
                }
                chosen.push(column);
            }
        }
        Ok(chosen)
    }

    /// A name goes before a position, and one in the same letter case before others.
    fn find(&self, item: &str) -> Result<Vec<usize>, String> {
        let named = |is_same: &dyn Fn(&str) -> bool| -> Vec<usize> {
            (0..self.width).filter(|&at| !item.is_empty() && is_same(self.given(at))).collect()
        };
        let mut found = named(&|name| name == item);
        if found.is_empty() {
            found = named(&|name| name.to_lowercase() == item.to_lowercase());
        }
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (found.len(), first.parse::<usize>(), last.parse::<usize>()) {
            (1, ..) => Ok(found),
            (2.., ..) => Err(format!("several columns are named {item}; give a position")),
            (_, Ok(first @ 1..), Ok(last)) if first <= last && last <= self.width => {
                Ok((first - 1..last).collect())
            }
            _ => {
                let known = match self.header {
                    Some(_) => format!("it has {}", list(&self.divide(&[]).1)),
                    None => "it has no header".into(),
                };
                let width = self.width;
                Err(format!("there is no column \"{item}\": {known}, and positions 1 to {width}"))
            }
        }
    }
}

/// `x`, `Y` or `x2`.
pub fn is_axis_name(name: &str) -> bool {
    let letters = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    ["x", "y", "z"].iter().any(|axis| letters.eq_ignore_ascii_case(axis))
}

/// `id`, `Row No.`, `point_id`, `userId`, `ID_point` and pandas' `Unnamed: 0`, but not `humid`.
pub fn is_id_name(name: &str) -> bool {
    let lower = name.to_lowercase();
    let words: Vec<_> = lower.split([' ', '_', '-', '.', ':']).filter(|w| !w.is_empty()).collect();
    match words[..] {
        ["unnamed" | "id", ..] | [.., "id"] | ["#"] | ["row", "number" | "num"] => true,
        [_] | ["row" | "point" | "sample", _] if ID_WORDS.contains(&words[words.len() - 1]) => true,
        _ => ["Id", "ID"].iter().any(|end| {
            name.strip_suffix(end).is_some_and(|rest| rest.ends_with(char::is_lowercase))
        }),
    }
}

/// Names for a summary or a message.
pub fn list(names: &[String]) -> String {
    let shown: Vec<_> = names.iter().take(LISTED).map(|name| format!("{name:.40}")).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
