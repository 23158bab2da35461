//! Reads a model of any format as a graph.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use lowwater::graph::{Graph, GraphSpec};
use lowwater_onnx::{Dims, Lowering, OnnxError};
use lowwater_tflite::Kernels;

use crate::answer::BadInput;
use crate::input::{read_graph, read_tflite};

const OTHER_NAMES: &str = " (any name but .onnx or .tflite is read as a graph file)";

/// One rank's graph.
pub struct Model {
    pub graph: Graph,
    /// Whether a budget bounds its arena. A training step's allocator is its framework's.
    pub is_for_arena: bool,
    /// Its own file and those of its weights, which no output may replace.
    pub files: Vec<PathBuf>,
}

/// How a model becomes a graph. `check` needs the options that `plan` had.
#[derive(clap::Args)]
pub struct ModelOptions {
    #[command(flatten)]
    dims: DimOptions,
    /// Keep the inputs intact, so that the caller can read them after the run.
    #[arg(long)]
    keep_inputs: bool,
    /// ONNX: give every output bytes of its own, with no views, in-place outputs or sub-tensors.
    #[arg(long)]
    no_sharing: bool,
    /// TFLite: the kernels that will run the model.
    #[arg(long, value_enum, ignore_case = true)]
    kernels: Option<KernelsName>,
}

/// Sizes for an ONNX model's open dimensions.
#[derive(clap::Args)]
pub struct DimOptions {
    /// ONNX: the size of a named dimension, or of an unnamed one as in x[0]=1. Give one for each.
    #[arg(long = "dim", value_name = "NAME=N", value_parser = parse_dim)]
    sizes: Vec<(String, u64)>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum KernelsName {
    /// Right with any kernels, optimised ones too.
    Any,
    /// Right only with the reference kernels, whose outputs can overlap their inputs.
    Reference,
}

impl From<KernelsName> for Kernels {
    fn from(name: KernelsName) -> Self {
        match name {
            KernelsName::Any => Self::Any,
            KernelsName::Reference => Self::Reference,
        }
    }
}

fn parse_dim(text: &str) -> Result<(String, u64), &'static str> {
    let parsed =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.into(), size.parse().ok()?)));
    parsed.ok_or("write a name and a whole number, as in batch=1")
}

impl DimOptions {
    /// Opens an ONNX model with these sizes.
    fn open(&self, path: &Path) -> Result<lowwater_onnx::Model, BadInput> {
        lowwater_onnx::Model::open(path, &self.sizes()?).map_err(|error| onnx_fault(path, error))
    }

    /// The sizes, of which each name has one.
    pub fn sizes(&self) -> Result<Dims, BadInput> {
        let mut dims = Dims::new();
        for (name, size) in &self.sizes {
            if dims.insert(name.clone(), *size).is_some_and(|other| other != *size) {
                return Err(BadInput(format!("--dim gives {name:?} two sizes")));
            }
        }
        Ok(dims)
    }
}

/// Also names the flags that any dimension without a size needs.
pub fn onnx_fault(path: &Path, error: OnnxError) -> BadInput {
    match &error {
        OnnxError::UnboundDimensions { names, .. } => {
            let flags: Vec<_> = names.iter().map(|name| format!("--dim '{name}=N'")).collect();
            BadInput::in_file(path, format!("{error}; add {}", flags.join(" ")))
        }
        _ => BadInput::in_file(path, error),
    }
}

impl ModelOptions {
    /// Reads the model of each rank. The file's extension says what it is.
    pub fn read_all(&self, paths: &[PathBuf]) -> Result<Vec<Model>, BadInput> {
        paths.iter().map(|path| self.read(path)).collect()
    }

    fn read(&self, path: &Path) -> Result<Model, BadInput> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let options = [
            ("--dim", "onnx", !self.dims.sizes.is_empty()),
            ("--no-sharing", "onnx", self.no_sharing),
            ("--kernels", "tflite", self.kernels.is_some()),
        ];
        if let Some((flag, kind, _)) =
            options.iter().find(|(_, kind, given)| *given && extension != *kind)
        {
            return Err(BadInput::in_file(path, format!("{flag} is only for .{kind} files")));
        }
        let mut files = vec![path.to_owned()];
        let (mut spec, is_for_arena) = match extension.to_str() {
            Some("onnx") => {
                let model = self.dims.open(path)?;
                files.extend(model.weight_files());
                (self.lower(&model).map_err(|error| BadInput::in_file(path, error))?, true)
            }
            Some("tflite") => (self.read_tflite(path)?, true),
            _ => {
                let may_be_another_kind = extension != "json" && path.is_file();
                let hint = if may_be_another_kind { OTHER_NAMES } else { "" };
                let graph = read_graph(path).map_err(|BadInput(cause)| BadInput(cause + hint))?;
                let is_for_arena = graph.shares_in_part() || !graph.spec().pools.is_empty();
                if !self.keep_inputs {
                    return Ok(Model { graph, is_for_arena, files });
                }
                (graph.spec().clone(), is_for_arena)
            }
        };
        if self.keep_inputs {
            spec.keep_inputs();
        }
        let graph = Graph::new(spec).map_err(|error| BadInput::in_file(path, error))?;
        Ok(Model { graph, is_for_arena, files })
    }

    fn lower(&self, model: &lowwater_onnx::Model) -> Result<GraphSpec, OnnxError> {
        let shares = !self.no_sharing;
        let lowering = Lowering {
            views: shares,
            in_place: shares,
            sub_tensors: shares,
            ..Lowering::default()
        };
        model.to_spec(lowering)
    }

    /// An ONNX model with no views, so that every tensor has its writer. Nothing for other files.
    pub fn read_without_views(&self, path: &Path) -> Result<Option<Graph>, BadInput> {
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
            return Ok(None);
        }
        let graph =
            self.dims.open(path)?.to_graph(Lowering { views: false, ..Lowering::default() });
        graph.map(Some).map_err(|error| BadInput::in_file(path, error))
    }

    fn read_tflite(&self, path: &Path) -> Result<GraphSpec, BadInput> {
        let file = read_tflite(path)?;
        let kernels = self.kernels.map_or(Kernels::Any, Kernels::from);
        lowwater_tflite::graph_spec(&file, kernels).map_err(|error| BadInput::in_file(path, error))
    }
}

/// Refuses a job that lacks ranks, unless it is one graph with one collective: that has no order to
/// agree on. Returns the line that says what is left unchecked.
pub fn excuse_missing_ranks(
    graphs: &[&Graph],
    path: &Path,
    missing: impl Display,
) -> Result<String, BadInput> {
    let ops = graphs.iter().flat_map(|graph| &graph.spec().ops);
    if graphs.len() > 1 || ops.filter(|op| op.collective.is_some()).count() > 1 {
        let cause =
            format!("a rank's file is missing: {missing}; give one for each rank, in order");
        return Err(BadInput::in_file(path, cause));
    }
    Ok(format!("Other ranks are missing, and not checked: {missing}."))
}
