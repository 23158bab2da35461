//! What `mst` and `cluster` share: the file of points, the outputs and the threads.

use std::path::{Path, PathBuf};

use lowwater_cluster::plot::Drawing;
use lowwater_cluster::{Device, Error, Metric, Options};

use crate::answer::{Answer, BadInput, counted, in_a_line};
use crate::flags::Threads;
use crate::output_file::OutputFile;
use crate::point_file::{NotFinite, PointFile, ReadOptions};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct PointArguments {
    /// A CSV or .npy file with a row for each point.
    #[arg(value_name = "POINTS")]
    path: PathBuf,
    #[command(flatten)]
    reading: ReadOptions,
    /// How distances are measured.
    #[arg(long, value_name = "euclidean|cosine|manhattan", default_value = "euclidean")]
    metric: Metric,
    /// Where the spanning tree is found. Both give the same one.
    #[arg(long, value_name = "cpu|gpu", default_value = "cpu")]
    device: Device,
    #[command(flatten)]
    threads: Threads,
    /// Draw the result in this .svg or .html file.
    #[arg(long, value_name = "FILE.svg", value_parser = parse_plot)]
    plot: Option<PathBuf>,
}

/// The files to write, known to be usable.
pub struct Outputs<'a> {
    pub table: Option<OutputFile<'a>>,
    plot: Option<(OutputFile<'a>, &'a Path)>,
}

fn parse_plot(text: &str) -> Result<PathBuf, &'static str> {
    let is_known = ["svg", "html"].iter().any(|known| has_extension(text.as_ref(), known));
    is_known.then(|| text.into()).ok_or("name a file that ends in .svg or .html")
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

impl PointArguments {
    pub fn reserve<'a>(&'a self, table: Option<&'a Path>) -> Result<Outputs<'a>, BadInput> {
        if let Some(table) = table.filter(|table| has_extension(table, "npy")) {
            return Err(BadInput::in_file(table, "the output is CSV; name a .csv file"));
        }
        let inputs = std::slice::from_ref(&self.path);
        let [table, plot] = OutputFile::reserve_both([table, self.plot.as_deref()], inputs)?;
        Ok(Outputs { table, plot: plot.zip(self.plot.as_deref()) })
    }

    /// Reads the points, and starts the answer with what was read.
    pub fn read(&self, rule: NotFinite) -> Result<(PointFile, Answer), BadInput> {
        let file = PointFile::read(&self.path, &self.reading, rule)?;
        let (count, dimensions) = (file.count(), file.dimensions());
        let mut answer = Answer::default();
        let (path, points) = (self.path.display(), counted(count, "point"));
        answer.lines.push(format!("{path}: {points} in {dimensions}-D"));
        if file.title_rows > 0 {
            answer.row("title rows", file.title_rows);
        }
        if !file.empty_rows.is_empty() {
            answer
                .row("empty rows", format!("{}, which keep their numbers", file.empty_rows.len()));
        }
        answer.row("columns", in_a_line(&file.columns));
        if !file.left_out.is_empty() {
            answer.row("left out", in_a_line(&file.left_out));
        }
        answer.field("empty_rows", file.empty_rows.len());
        answer.field("points", count);
        answer.field("dimensions", dimensions);
        answer.field("columns", file.columns.clone());
        answer.field("left_out_columns", file.left_out.clone());
        Ok((file, answer))
    }

    /// Runs `work` with a progress bar. `k_option` is where `k` came from.
    pub fn compute<T>(
        &self,
        (k_option, k): (&str, usize),
        work: impl FnOnce(&Options) -> Result<T, Error>,
    ) -> Result<T, BadInput> {
        let progress = Progress::new("spanning");
        let report = |share| progress.report(share);
        let options = Options {
            k,
            threads: self.threads.most,
            metric: self.metric,
            progress: Some(&report),
            device: self.device,
            cancel: None,
        };
        let explain = |error| match error {
            Error::Neighbours { k, points } => {
                format!("{k_option} is {k}, above the number of points, {points}")
            }
            Error::NotFinite { row, value, .. } => {
                format!(
                    "row {row}, counting from 0, has {value}, but a tree needs finite coordinates"
                )
            }
            Error::NoDirection(row) => {
                format!("row {row}, counting from 0, is all zeros, so it has no cosine distance")
            }
            other => other.to_string(),
        };
        work(&options).map_err(|error| BadInput::in_file(&self.path, explain(error)))
    }
}

impl Outputs<'_> {
    /// Writes what `draw` gives, if a plot was asked for.
    pub fn draw(&self, draw: impl FnOnce() -> Drawing) -> Result<(), BadInput> {
        let Some((file, path)) = &self.plot else { return Ok(()) };
        let text = if has_extension(path, "html") { draw().html() } else { draw().svg() };
        file.write(text.as_bytes())
    }
}
