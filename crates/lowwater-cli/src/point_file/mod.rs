//! Points in a CSV or `.npy` file, read as a stream.

mod array;
mod cells;
mod columns;
mod doubts;
mod header;
mod layout;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::answer::BadInput;
use crate::npy;
use crate::progress::Watched;
use crate::table::DecimalMark;

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The layout is judged by this many rows.
const SAMPLE_ROWS: usize = 1000;
/// What this many rows have in common is no accident.
const TELLING_ROWS: usize = 10;
const CHOOSE: &str = "choose the coordinates with --columns, by name or by position from 1";

/// What the user may say about a file.
#[derive(clap::Args)]
pub struct ReadOptions {
    /// The coordinates, by name or by position from 1, as in x,y or 2-4. By default, every column of
    /// numbers that is no id or label.
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    columns: Vec<String>,
    /// Whether the first row of a CSV table names its columns. By default, its cells tell.
    #[arg(long, value_name = "yes|no", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    header: Option<bool>,
    /// The decimal mark of a CSV file. By default, its numbers tell.
    #[arg(long, value_name = "point|comma", ignore_case = true, hide_possible_values = true)]
    decimal: Option<DecimalMark>,
}

/// What to do with a CSV cell that is empty, NaN or infinite.
#[derive(Clone, Copy, PartialEq)]
pub enum NotFinite {
    Keep,
    /// Only the reader can name its line.
    Refuse,
}

/// Row after row.
pub enum Coordinates {
    Single(Vec<f32>),
    Double(Vec<f64>),
}

/// At least one point, and what else the file said.
pub struct PointFile {
    pub coordinates: Coordinates,
    /// The name of each coordinate's column, or else its position from 1.
    pub columns: Vec<String>,
    /// The same for the other columns.
    pub left_out: Vec<String>,
    /// Each row's cell in the column that identifies it, if there is one.
    pub ids: Option<csv::StringRecord>,
    pub title_rows: usize,
    /// For each row of empty cells before the last point, how many points come before it. Under
    /// [`NotFinite::Keep`] it is a point too.
    pub empty_rows: Vec<usize>,
}

impl PointFile {
    /// Tells the format by the contents, so that a pipe works too.
    pub fn read(path: &Path, options: &ReadOptions, rule: NotFinite) -> Result<Self, BadInput> {
        let read = || {
            let file = File::open(path).map_err(|error| error.to_string())?;
            let mut file = Watched::new(file);
            let mut start = Vec::new();
            let magic = file.by_ref().take(npy::MAGIC.len() as u64).read_to_end(&mut start);
            magic.map_err(|error| error.to_string())?;
            let whole = start.as_slice().chain(file);
            if start == npy::MAGIC {
                array::read(whole, options)
            } else if start.starts_with(ZIP_MAGIC) {
                Err("is a workbook or an archive; save the points as CSV or .npy".into())
            } else {
                text::read(whole, options, rule)
            }
        };
        read().map_err(|cause| BadInput::in_file(path, cause))
    }

    pub fn dimensions(&self) -> usize {
        self.columns.len()
    }

    pub fn count(&self) -> usize {
        match &self.coordinates {
            Coordinates::Single(values) => values.len() / self.dimensions(),
            Coordinates::Double(values) => values.len() / self.dimensions(),
        }
    }

    /// The number of a point's row, in a file whose empty rows are no points.
    pub fn row_of(&self, point: usize) -> usize {
        point + self.empty_rows.partition_point(|&before| before <= point)
    }
}
