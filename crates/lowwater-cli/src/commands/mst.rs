//! `lowwater mst`.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use lowwater_cluster::{Edge, Points, plot, spanning_tree};

use super::points::PointArguments;
use crate::answer::{Answer, BadInput};
use crate::flags::parse_count;
use crate::point_file::{Coordinates, NotFinite, PointFile};
use crate::table::as_text;

#[derive(clap::Args)]
pub struct Arguments {
    /// No edge weighs less than either end's distance to its K-th nearest point, counting itself.
    #[arg(short, value_name = "K", default_value = "1", value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    k: NonZeroUsize,
    /// Write the edges here, by rising weight. Rows count from 0.
    #[arg(short, long, value_name = "EDGES.csv")]
    output: Option<PathBuf>,
    #[command(flatten)]
    points: PointArguments,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let outputs = arguments.points.reserve(arguments.output.as_deref())?;
    let (file, mut answer) = arguments.points.read(NotFinite::Refuse)?;
    let (k, dimensions) = (arguments.k.get(), file.dimensions());
    let tree = arguments.points.compute(("k", k), |options| match &file.coordinates {
        Coordinates::Single(values) => spanning_tree(Points::new(values, dimensions)?, options),
        Coordinates::Double(values) => spanning_tree(Points::new(values, dimensions)?, options),
    })?;
    let edges = tree.edges;
    if let Some(table) = &outputs.table {
        table.write_with(|out| write_edges(out, &edges, &file))?;
    }
    outputs.draw(|| match &file.coordinates {
        Coordinates::Single(values) => plot::tree(values, &file.columns, &edges),
        Coordinates::Double(values) => plot::tree(values, &file.columns, &edges),
    })?;

    let weight = edges.iter().fold(0.0, |sum, edge| sum + edge.weight);
    let heaviest = edges.last().map(|edge| edge.weight);
    answer.row("k", k);
    answer.row("edges", edges.len());
    answer.row("weight", format!("{weight:?}"));
    heaviest.inspect(|heaviest| answer.row("heaviest", format!("{heaviest:?}")));
    answer.field("k", k);
    answer.field("edges", edges.len());
    answer.field("weight", weight);
    answer.field("heaviest_weight", heaviest);
    Ok(answer)
}

fn write_edges(out: impl Write, edges: &[Edge], file: &PointFile) -> io::Result<()> {
    let (mut table, ids) = (csv::Writer::from_writer(out), file.ids.as_ref());
    let id_names = ids.iter().flat_map(|_| ["from_id", "to_id"]);
    table.write_record(["from", "to", "weight"].into_iter().chain(id_names))?;
    for edge in edges {
        let ends = edge.ends.map(|end| end as usize);
        let ids = ids.map(|ids| ends.map(|end| as_text(&ids[end])));
        table.serialize((ends.map(|end| file.row_of(end)), edge.weight, ids.as_slice()))?;
    }
    table.flush()
}
