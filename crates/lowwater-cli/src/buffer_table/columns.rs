//! Which column holds what.

use std::collections::BTreeMap;

use crate::table::Row;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Id,
    Lower,
    Upper,
    Size,
    Alignment,
    Hint,
    Gaps,
    Pool,
    Offset,
}

impl Field {
    /// In the order that they are written.
    pub const ALL: [Self; 9] = {
        use Field::{Alignment, Gaps, Hint, Id, Lower, Offset, Pool, Size, Upper};
        [Id, Lower, Upper, Size, Alignment, Hint, Gaps, Pool, Offset]
    };

    /// The names that it is read by. It is written by the first.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Id => &["id", "buffer", "buffer_id"],
            Self::Lower => &["lower", "begin", "start"],
            Self::Upper => &["upper", "end"],
            Self::Size => &["size"],
            Self::Alignment => &["alignment", "align"],
            Self::Hint => &["hint"],
            Self::Gaps => &["gaps"],
            Self::Pool => &["pool"],
            Self::Offset => &["offset"],
        }
    }

    /// `Offsets`, `alignment (bytes)` or `pool_name`.
    fn is_resembled_by(self, name: &str) -> bool {
        let name = name.to_lowercase();
        let first_word = name.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        first_word.trim_end_matches('s') == self.names()[0].trim_end_matches('s')
            || self == Self::Alignment && name.contains("align")
    }

    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase().replace([' ', '-'], "_");
        Self::ALL.into_iter().find(|field| field.names().contains(&name.as_str()))
    }
}

pub struct Columns {
    /// By field: its position, and its name as the file spells it.
    known: [Option<(usize, String)>; Field::ALL.len()],
    /// By position, the name of every other column that has a name or holds something.
    pub others: BTreeMap<usize, String>,
}

impl Columns {
    pub fn new(header: &Row) -> Result<Self, String> {
        let mut columns = Self { known: Default::default(), others: BTreeMap::new() };
        for (position, name) in header.cells().enumerate().filter(|(_, name)| !name.is_empty()) {
            let Some(field) = Field::named(name) else {
                columns.others.insert(position, name.into());
                continue;
            };
            if let Some((_, first)) = columns.known[field as usize].replace((position, name.into()))
            {
                return Err(header.fault(format!("columns {first:?} and {name:?} mean the same")));
            }
        }
        let required = [Field::Id, Field::Lower, Field::Upper, Field::Size];
        if let Some(field) = required.into_iter().find(|&field| columns.find(field).is_none()) {
            return Err(
                header.fault(format!("the header has no column {}", field.names().join(" or ")))
            );
        }
        // Copied and not obeyed, these would give a packing that breaks what the file asks.
        for field in [Field::Alignment, Field::Gaps, Field::Pool, Field::Offset] {
            let like = columns.others.values().find(|name| field.is_resembled_by(name));
            if let Some(name) = like.filter(|_| columns.find(field).is_none()) {
                let own = field.names()[0];
                let advice =
                    format!("name it {own} to have it obeyed, or less like it to have it copied");
                return Err(header.fault(format!("column {name:?} may mean {own}; {advice}")));
            }
        }
        Ok(columns)
    }

    /// Names the columns with no name in which `row` holds something.
    pub fn add_unnamed(&mut self, row: &Row) {
        for (position, _) in row.cells().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            if self.known.iter().flatten().all(|&(known, _)| known != position) {
                self.others.entry(position).or_insert_with(|| format!("column {}", position + 1));
            }
        }
    }

    /// The position and the name of `field`.
    pub fn find(&self, field: Field) -> Option<(usize, &str)> {
        self.known[field as usize].as_ref().map(|(position, name)| (*position, name.as_str()))
    }

    /// Whether lifespans and gaps include their last time.
    pub fn is_inclusive(&self) -> bool {
        self.find(Field::Upper).is_some_and(|(_, name)| name.eq_ignore_ascii_case("end"))
    }
}
