//! `lowwater cluster`.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use csv::StringRecord;
use lowwater_cluster::{Clustering, INFINITE, MISSING, NOISE, Selection, Settings, hdbscan, plot};

use super::points::PointArguments;
use crate::answer::{Answer, BadInput, in_a_line, percent};
use crate::flags::parse_count;
use crate::point_file::{Coordinates, NotFinite};
use crate::table::as_text;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// The fewest points in a cluster.
    #[arg(long, value_name = "N", default_value = "5", value_parser = parse_cluster_size)]
    min_cluster_size: usize,
    /// Density is measured at the K-th nearest point, counting itself. By default, the least
    /// cluster size.
    #[arg(short = 'k', long, value_name = "K", value_parser = parse_count)]
    min_samples: Option<NonZeroUsize>,
    /// Pass over larger clusters, for their parts.
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_cluster_size: Option<NonZeroUsize>,
    /// Undo the splits at a distance below this.
    #[arg(long, alias = "cluster-selection-epsilon", value_name = "DISTANCE")]
    #[arg(default_value = "0", value_parser = parse_distance)]
    epsilon: f64,
    /// Choose the most stable clusters (excess of mass), or the finest.
    #[arg(long, alias = "cluster-selection-method", value_name = "eom|leaf")]
    #[arg(default_value = "eom")]
    selection: Selection,
    /// Let all the points be one cluster, less its outliers.
    #[arg(long)]
    allow_single_cluster: bool,
    /// Write each row's label, probability and outlier score here.
    #[arg(short, long, value_name = "LABELS.csv")]
    output: Option<PathBuf>,
    #[command(flatten)]
    points: PointArguments,
}

fn parse_cluster_size(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&size| size >= 2).ok_or("write a whole number, 2 or more")
}

fn parse_distance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&value| value >= 0.0).ok_or("write a number, 0 or more, as in 0.5")
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let outputs = arguments.points.reserve(arguments.output.as_deref())?;
    let (file, mut answer) = arguments.points.read(NotFinite::Keep)?;
    let settings = Settings {
        min_cluster_size: arguments.min_cluster_size,
        max_cluster_size: arguments.max_cluster_size.map(NonZeroUsize::get),
        epsilon: arguments.epsilon,
        selection: arguments.selection,
        allow_single_cluster: arguments.allow_single_cluster,
    };
    let k = match arguments.min_samples {
        Some(k) => ("--min-samples", k.get()),
        None => ("--min-cluster-size", settings.min_cluster_size),
    };
    let found = arguments.points.compute(k, |options| match &file.coordinates {
        Coordinates::Single(values) => hdbscan(values, file.dimensions(), &settings, options),
        Coordinates::Double(values) => hdbscan(values, file.dimensions(), &settings, options),
    })?;
    if let Some(table) = &outputs.table {
        table.write_with(|out| write_labels(out, &found, file.ids.as_ref()))?;
    }
    outputs.draw(|| match &file.coordinates {
        Coordinates::Single(values) => plot::clusters(values, &file.columns, &found),
        Coordinates::Double(values) => plot::clusters(values, &file.columns, &found),
    })?;
    answer.field("k", k.1);
    describe(&mut answer, &found);
    Ok(answer)
}

fn describe(answer: &mut Answer, found: &Clustering) {
    let sizes = found.sizes();
    answer.row("clusters", sizes.len());
    if !sizes.is_empty() {
        let mut falling = sizes.clone();
        falling.sort_unstable_by(|a, b| b.cmp(a));
        answer.row("sizes", in_a_line(falling));
    }
    answer.field("clusters", sizes.len());
    answer.field("sizes", sizes);
    for (name, label) in [("noise", NOISE), ("infinite", INFINITE), ("missing", MISSING)] {
        let count = found.labels.iter().filter(|&&own| own == label).count();
        if count > 0 || label == NOISE {
            let share = percent(count as f64 / found.labels.len() as f64);
            answer.row(name, format!("{count} ({share}), labelled {label}"));
        }
        answer.field(name, count);
    }
}

fn write_labels(out: impl Write, found: &Clustering, ids: Option<&StringRecord>) -> io::Result<()> {
    let mut table = csv::Writer::from_writer(out);
    let names = ["row", "label", "probability", "outlier_score"];
    table.write_record(names.into_iter().chain(ids.map(|_| "id")))?;
    for (row, label) in found.labels.iter().enumerate() {
        // NaN is an empty cell.
        let scores = [found.probabilities[row], found.outlier_scores[row]];
        let scores = scores.map(|score| Some(score).filter(|score| !score.is_nan()));
        table.serialize((row, label, scores, ids.map(|ids| as_text(&ids[row])).as_slice()))?;
    }
    table.flush()
}
