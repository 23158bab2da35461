//! Reads a model of any format as a graph.

use std::path::{Path, PathBuf};

use lowwater::format::graph_from_json;
use lowwater::graph::{Graph, GraphSpec};
use lowwater::job::{self, Bounded, Rank};
use lowwater_onnx::{Dims, Lowering, OnnxError};
use lowwater_tflite::Kernels;

use crate::answer::BadInput;
use crate::input::{read_tflite, read_with};

const OTHER_NAMES: &str = " (any name but .onnx or .tflite is read as a graph file)";

/// One rank's graph.
pub struct Model {
    pub graph: Graph,
    pub bounded: Bounded,
    /// For segmenting an ONNX model, in which every tensor needs its writer.
    without_views: Option<Graph>,
    /// Its own file and those of its weights, which no output may replace.
    pub files: Vec<PathBuf>,
}

impl Model {
    pub fn rank(&self) -> Rank<'_> {
        Rank {
            graph: &self.graph,
            bounded: self.bounded,
            without_views: self.without_views.as_ref(),
        }
    }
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
    /// Right with Arm's CMSIS-NN on any Cortex-M, and with the reference kernels.
    CmsisNn,
    /// Right with Espressif's ESP-NN on any ESP32, and with the reference kernels.
    EspNn,
}

impl From<KernelsName> for Kernels {
    fn from(name: KernelsName) -> Self {
        match name {
            KernelsName::Any => Self::Any,
            KernelsName::Reference => Self::Reference,
            KernelsName::CmsisNn => Self::CmsisNn,
            KernelsName::EspNn => Self::EspNn,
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
    pub fn read_all(&self, paths: &[PathBuf], to_segment: bool) -> Result<Vec<Model>, BadInput> {
        paths.iter().map(|path| self.read(path, to_segment)).collect()
    }

    fn read(&self, path: &Path, to_segment: bool) -> Result<Model, BadInput> {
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
        let (mut files, mut without_views) = (vec![path.to_owned()], None);
        let (mut spec, bounded) = match extension.to_str() {
            Some("onnx") => {
                let model = self.dims.open(path)?;
                files.extend(model.weight_files());
                let viewless = Lowering { views: false, ..Lowering::default() };
                let graph = to_segment.then(|| model.to_graph(viewless)).transpose();
                without_views = graph.map_err(|error| BadInput::in_file(path, error))?;
                let spec = self.lower(&model).map_err(|error| BadInput::in_file(path, error))?;
                (spec, Bounded::Arena)
            }
            Some("tflite") => (self.read_tflite(path)?, Bounded::Arena),
            _ => {
                let may_be_another_kind = extension != "json" && path.is_file();
                let hint = if may_be_another_kind { OTHER_NAMES } else { "" };
                let graph = read_with(path, graph_from_json);
                let graph = graph.map_err(|BadInput(cause)| BadInput(cause + hint))?;
                let bounded = Rank::new(&graph).bounded;
                if !self.keep_inputs {
                    return Ok(Model { graph, bounded, without_views, files });
                }
                (graph.spec().clone(), bounded)
            }
        };
        if self.keep_inputs {
            spec.keep_inputs();
        }
        let graph = Graph::new(spec).map_err(|error| BadInput::in_file(path, error))?;
        Ok(Model { graph, bounded, without_views, files })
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

    fn read_tflite(&self, path: &Path) -> Result<GraphSpec, BadInput> {
        let file = read_tflite(path)?;
        let kernels = self.kernels.map_or(Kernels::Any, Kernels::from);
        lowwater_tflite::graph_spec(&file, kernels).map_err(|error| BadInput::in_file(path, error))
    }
}

/// Names the file of the rank at fault.
pub fn job_fault(paths: &[PathBuf], error: &job::Error) -> BadInput {
    match error {
        job::Error::Rank { rank, cause } => BadInput::in_file(&paths[*rank], cause),
        _ => BadInput(error.to_string()),
    }
}
