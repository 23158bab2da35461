//! One file a subcommand. Each has its `Arguments`, and a `run` that prints nothing.

mod check;
mod cluster;
mod explain;
mod mst;
mod pack;
mod plan;
mod points;
mod run;
mod shrink;

use crate::answer::{Answer, BadInput};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Order and recompute a model's operators so that it fits a byte budget.
    Plan(plan::Arguments),
    /// Replay a plan, and prove that it computes the model within the bytes that it claims.
    Check(check::Arguments),
    /// Give offsets to the buffers in a CSV file, in the least memory or within a capacity.
    Pack(pack::Arguments),
    /// Rewrite a TFLite model so that TFLite Micro runs it in a smaller arena.
    Shrink(shrink::Arguments),
    /// Run an ONNX model inside its planned arena.
    Run(run::Arguments),
    /// Say who waits for whom in a hung PyTorch job, and why, from its Flight Recorder dumps.
    Explain(explain::Arguments),
    /// Find the exact minimum spanning tree of the points in a CSV or .npy file.
    Mst(mst::Arguments),
    /// Cluster the points in a CSV or .npy file with HDBSCAN.
    Cluster(cluster::Arguments),
}

impl Command {
    pub fn run(&self) -> Result<Answer, BadInput> {
        match self {
            Self::Plan(arguments) => plan::run(arguments),
            Self::Check(arguments) => check::run(arguments),
            Self::Explain(arguments) => explain::run(arguments),
            Self::Mst(arguments) => mst::run(arguments),
            Self::Cluster(arguments) => cluster::run(arguments),
            Self::Pack(arguments) => pack::run(arguments),
            Self::Shrink(arguments) => shrink::run(arguments),
            Self::Run(arguments) => run::run(arguments),
        }
    }
}
