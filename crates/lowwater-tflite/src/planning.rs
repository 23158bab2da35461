//! Plans the subgraphs from the innermost out. A callee's arena is its caller's workspace.

use std::collections::{HashMap, HashSet};

use lowwater::deploy::{Placed, deploy};
use lowwater::graph::{Graph, GraphSpec};
use lowwater::{Limits, Options};

use crate::device::Build;
use crate::interpreter::Head;
use crate::lower::{lower, refuse_immovable};
use crate::model::{Model, Storage};
use crate::{Device, Kernels, TfliteError};

/// The graph of the main subgraph. Scratch buffers and the subgraphs that an operator runs are
/// its workspace. Names start with the index that the file gives.
///
/// ```
/// use lowwater::graph::Graph;
/// use lowwater_tflite::{Kernels, graph_spec};
///
/// let file = std::fs::read("tests/fixtures/branches.tflite")?;
/// let graph = Graph::new(graph_spec(&file, Kernels::Any)?)?;
/// assert_eq!(graph.spec().ops[0].kind, "FULLY_CONNECTED");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn graph_spec(file: &[u8], kernels: Kernels) -> Result<GraphSpec, TfliteError> {
    let model = Model::read(file)?;
    // This refuses calls that never end.
    Head::of(&model, Build::Reference)?;
    refuse_immovable(&model)?;
    let builds = if kernels == Kernels::Any {
        vec![Build::Reference]
    } else {
        Device::from(kernels).budgeted()
    };
    Planner::new(&model, kernels, &builds, Limits::default()).lower(0)
}

/// A new order and offsets for a model.
pub(crate) struct Layout {
    /// For each subgraph, its operators' old indices in their new order.
    pub orders: Vec<Vec<usize>>,
    /// For each tensor of each subgraph in turn. `None` leaves it to the interpreter.
    pub offsets: Vec<Option<u64>>,
    /// No order of the main subgraph holds less.
    pub bound_bytes: u64,
    /// The main subgraph, and its plan.
    pub main: (Graph, Placed),
}

/// Leaves gaps for the scratch buffers of `builds`. The calls of `model` must be known to end.
pub(crate) fn layout(
    model: &Model,
    kernels: Kernels,
    builds: &[Build],
    limits: Limits,
) -> Result<Layout, TfliteError> {
    refuse_immovable(model)?;
    let mut planner = Planner::new(model, kernels, builds, limits);
    let (graph, bound_bytes) = planner.plan(0)?;
    let mut layout = Layout {
        orders: model.subgraphs.iter().map(|s| (0..s.operators.len()).collect()).collect(),
        offsets: model.subgraphs.iter().flat_map(|s| &s.tensors).map(|_| None).collect(),
        bound_bytes,
        main: (graph, planner.placed[0].clone().expect("it was just planned")),
    };
    for (order, placed) in layout.orders.iter_mut().zip(&planner.placed) {
        if let Some(placed) = placed {
            *order = placed.schedule.iter().map(|op| op.index()).collect();
        }
    }
    planner.locate(0, 0, &mut layout.offsets);
    Ok(layout)
}

struct Planner<'a> {
    model: &'a Model<'a>,
    kernels: Kernels,
    builds: &'a [Build],
    limits: Limits<'a>,
    first_tensors: Vec<usize>,
    call_counts: Vec<usize>,
    operator_count: usize,
    /// Positions among all tensors that must have no offset. The interpreter looks up a variable
    /// of any subgraph by its index within that subgraph, and allocates it only if it finds none.
    shadowed: HashSet<usize>,
    placed: Vec<Option<Placed>>,
    frame_bytes: Vec<u64>,
}

impl<'a> Planner<'a> {
    fn new(
        model: &'a Model<'a>,
        kernels: Kernels,
        builds: &'a [Build],
        limits: Limits<'a>,
    ) -> Self {
        let count = model.subgraphs.len();
        let mut call_counts = vec![0; count];
        let operators = model.subgraphs.iter().flat_map(|subgraph| &subgraph.operators);
        operators
            .flat_map(|operator| &operator.callees)
            .for_each(|&callee| call_counts[callee] += 1);
        let tensors =
            model.subgraphs.iter().flat_map(|subgraph| subgraph.tensors.iter().enumerate());
        let variables = tensors.filter(|(_, tensor)| tensor.storage == Storage::Variable);
        Self {
            model,
            kernels,
            builds,
            limits,
            first_tensors: model.first_tensors(),
            call_counts,
            operator_count: model.subgraphs.iter().map(|subgraph| subgraph.operators.len()).sum(),
            shadowed: variables.map(|(index, _)| index).collect(),
            placed: vec![None; count],
            frame_bytes: vec![0; count],
        }
    }

    fn lower(&mut self, index: usize) -> Result<GraphSpec, TfliteError> {
        for &callee in self.model.subgraphs[index].operators.iter().flat_map(|op| &op.callees) {
            if self.placed[callee].is_none() {
                self.plan(callee)?;
            }
        }
        let may_share = |tensor| !self.shadowed.contains(&(self.first_tensors[index] + tensor));
        Ok(lower(self.model, index, self.kernels, self.builds, &self.frame_bytes, may_share))
    }

    /// Returns the subgraph's graph, and a lower bound on its arena.
    fn plan(&mut self, index: usize) -> Result<(Graph, u64), TfliteError> {
        let graph = Graph::new(self.lower(index)?)?;
        // The subgraphs share the work, by their size.
        let effort =
            self.limits.effort * graph.ops().len() as f64 / self.operator_count.max(1) as f64;
        let deployment =
            deploy(&graph, &Options::default().with_limits(Limits { effort, ..self.limits }))?;
        self.frame_bytes[index] = deployment.placed.arena_bytes;
        self.placed[index] = Some(deployment.placed);
        Ok((graph, deployment.order_bound_bytes))
    }

    /// Fills in the offsets of a subgraph whose arena starts at `base`, and those of its callees.
    fn locate(&self, index: usize, base: u64, offsets: &mut [Option<u64>]) {
        let subgraph = &self.model.subgraphs[index];
        let Some(Placed { plan, schedule, .. }) = &self.placed[index] else { return };
        let mut by_name = HashMap::new();
        for placement in plan.placements.iter().flatten() {
            if let Some(name) = &placement.tensor {
                by_name.insert(name, base + placement.offset);
            } else if let Some(step) = placement.step {
                // One with several callers would need the same place in each.
                let callees = subgraph.operators[schedule[step].index()].callees.iter();
                for &callee in callees.filter(|&&callee| self.call_counts[callee] == 1) {
                    self.locate(callee, base + placement.offset, offsets);
                }
            }
        }
        for (position, tensor) in (self.first_tensors[index]..).zip(&subgraph.tensors) {
            if tensor.storage == Storage::Arena && !self.shadowed.contains(&position) {
                // The interpreter would find room even for a tensor that nothing uses.
                offsets[position] = Some(by_name.get(&tensor.name).copied().unwrap_or(0));
            }
        }
    }
}
