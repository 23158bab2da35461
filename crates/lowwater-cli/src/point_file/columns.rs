//! Columns' names, and what they say.

use crate::answer::in_a_line;
use crate::table::Row;

const CLASS_WORDS: [&str; 4] = ["label", "class", "cluster", "target"];

/// What a column's name says of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// `x`, `Y` or `x2`.
    Axis,
    /// `index`, `row`, pandas' `Unnamed: 0`, or a last word of `id`, as in `point_id` and `userId`.
    Id,
    /// One of the words for a class.
    Class,
    /// It only has one of those words, or ends like one: `customerid`, `true_label`, but also `acid`.
    Doubtful,
    Plain,
}

impl Role {
    pub fn of(name: &str) -> Self {
        let lower = name.to_lowercase();
        let words: Vec<_> = lower.split(|c: char| !c.is_alphanumeric()).collect();
        let is_camel_id =
            |end| name.strip_suffix(end).is_some_and(|it| it.ends_with(char::is_lowercase));
        let has = |word: &str| words.contains(&word) || lower.ends_with(word);
        match lower.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_') {
            "x" | "y" | "z" | "col" | "column" => Self::Axis,
            _ if ["index", "row"].contains(&&*lower) || lower.starts_with("unnamed:") => Self::Id,
            _ if words.last() == Some(&"id") || is_camel_id("Id") || is_camel_id("ID") => Self::Id,
            _ if CLASS_WORDS.contains(&&*lower) => Self::Class,
            _ if CLASS_WORDS.into_iter().chain(["id", "index"]).any(has) => Self::Doubtful,
            _ => Self::Plain,
        }
    }
}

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

    /// pandas and R leave the name of their index out. `row` is an axis beside `col`.
    pub fn role(&self, column: usize) -> Role {
        let is = |at, name: &str| self.given(at).eq_ignore_ascii_case(name);
        match self.given(column) {
            "" if column == 0 && self.header.is_some() => Role::Id,
            _ if is(column, "row")
                && (0..self.width).any(|at| is(at, "col") || is(at, "column")) =>
            {
                Role::Axis
            }
            name => Role::of(name),
        }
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
                    Some(_) => format!("it has {}", in_a_line(self.divide(&[]).1)),
                    None => "it has no header".into(),
                };
                let width = self.width;
                Err(format!("there is no column \"{item}\": {known}, and positions 1 to {width}"))
            }
        }
    }
}
