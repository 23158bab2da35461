//! From buffers and their offsets to text.

use std::io::{self, Write};

use lowwater::arena::{Gap, Solution};

use super::BufferTable;
use super::columns::Field;
use crate::table::as_text;

impl BufferTable {
    /// Writes the rows in the order that they were read, with exclusive ends and with `offset` last.
    pub fn write(&self, solution: &Solution, out: impl Write) -> io::Result<()> {
        let has_pools = self.problem.pools.iter().any(|pool| !pool.name.is_empty());
        let is_written = |&field: &Field| match field {
            Field::Offset => false,
            Field::Pool => has_pools,
            _ => self.columns.find(field).is_some(),
        };
        let fields: Vec<_> = Field::ALL.into_iter().filter(is_written).collect();
        let mut writer = csv::Writer::from_writer(out);
        let names = fields.iter().map(|field| field.names()[0]).chain(self.other_columns());
        writer.serialize((Vec::from_iter(names.map(as_text)), Field::Offset.names()[0]))?;
        for (index, row) in self.rows.iter().enumerate() {
            let own = Vec::from_iter(fields.iter().map(|&it| self.cell(solution, index, it)));
            let others = self.columns.others.keys().map(|&position| row.cell(position));
            let cells = own.iter().map(String::as_str).chain(others).map(as_text);
            writer.serialize((Vec::from_iter(cells), solution.offsets[index]))?;
        }
        writer.flush()
    }

    fn cell(&self, solution: &Solution, index: usize, field: Field) -> String {
        let buffer = &self.problem.buffers[index];
        match field {
            Field::Id => buffer.name.clone(),
            Field::Lower => buffer.lifespan.start.to_string(),
            Field::Upper => buffer.lifespan.end.to_string(),
            Field::Size => buffer.size.to_string(),
            Field::Alignment => buffer.alignment.to_string(),
            Field::Hint => buffer.hint.map_or_else(|| "-1".into(), |hint| hint.to_string()),
            Field::Gaps => buffer.gaps.iter().map(gap_text).collect::<Vec<_>>().join(" "),
            Field::Pool => self.problem.pools[solution.pools[index]].name.clone(),
            Field::Offset => solution.offsets[index].to_string(),
        }
    }
}

fn gap_text(gap: &Gap) -> String {
    let window = gap.window.as_ref().map(|bytes| format!("@{}:{}", bytes.start, bytes.end));
    format!("{}-{}{}", gap.lifespan.start, gap.lifespan.end, window.unwrap_or_default())
}
