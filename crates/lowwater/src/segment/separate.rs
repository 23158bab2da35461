//! Gives each back end a pool of its own, and makes the copies between pools operators.

use std::collections::{HashMap, HashSet};

use index_vec::{IndexVec, index_vec};

use super::dag::Dag;
use super::problem::Assignment;
use crate::graph::{Graph, GraphError, GraphSpec, OpId, OpSpec, PoolSpec, TensorId, TensorSpec};
use crate::plan::SegmentPlan;

/// A segment's position, or `None` for the host.
type Site = Option<usize>;

/// The graph that runs when back ends take `segments`. Every operator keeps its name, and reads
/// and writes only its own pool and weights. Inputs and outputs keep their names, on the host.
pub fn separate(graph: &Graph, segments: &[SegmentPlan]) -> Result<Graph, GraphError> {
    if segments.is_empty() {
        return Ok(graph.clone());
    }
    let mut separator = Separator::new(graph, segments)?;
    graph.plain_order().iter().for_each(|&op| separator.add(op));
    Graph::new(separator.finish())
}

/// Adds edges under which nothing else runs for the first time in the midst of a segment.
///
/// Panics if `segments` form a cycle, which those of [`segment`](super::segment) never do.
pub fn keep_together(graph: &Graph, segments: &[SegmentPlan]) -> Result<Graph, GraphError> {
    let sites = sites(graph, segments)?;
    let (dag, node_of) = Dag::new(graph);
    let mut labels = vec![None; dag.len()];
    sites.iter_enumerated().for_each(|(op, &site)| labels[node_of[op]] = site);
    let (_, position) = dag.contract(&Assignment::new(labels));
    let mut order = graph.plain_order().to_vec();
    order.sort_by_key(|&op| position[node_of[op]]);

    // Each run keeps its last operator, so that the edges are as few as the operators.
    let runs: Vec<_> = order.chunk_by(|&one, &other| sites[one] == sites[other]).collect();
    let mut edges = Vec::new();
    for [earlier, later] in runs.array_windows() {
        let (&last, others) = earlier.split_last().expect("a run is not empty");
        edges.extend(others.iter().map(|&op| [op, last]));
        edges.extend(later.iter().map(|&op| [last, op]));
    }
    graph.with_edges(&edges)
}

fn sites(graph: &Graph, segments: &[SegmentPlan]) -> Result<IndexVec<OpId, Site>, GraphError> {
    let ids: HashMap<_, _> =
        graph.ops().indices().map(|op| (&graph.op_spec(op).name, op)).collect();
    let mut sites: IndexVec<OpId, Site> = index_vec![None; graph.ops().len()];
    for (index, segment) in segments.iter().enumerate() {
        for name in &segment.ops {
            let refuse = |cause: &str| GraphError::Op { name: name.clone(), cause: cause.into() };
            let &op = ids.get(name).ok_or_else(|| refuse("is in a segment, but not the graph"))?;
            if sites[op].replace(index).is_some() {
                return Err(refuse("is listed twice among the segments"));
            }
        }
    }
    Ok(sites)
}

struct Separator<'a> {
    graph: &'a Graph,
    segments: &'a [SegmentPlan],
    sites: IndexVec<OpId, Site>,
    /// The pool of each tensor under its own name. `None` is the host.
    homes: IndexVec<TensorId, Option<&'a str>>,
    /// Where the host's tensors go, if the graph lists pools and so has no unnamed one.
    host_pool: Option<String>,
    /// The name that a tensor has at a site away from its home.
    twins: HashMap<(TensorId, Site), String>,
    /// For a version that never goes home, the one that lies there meanwhile, if any.
    left_at_home: HashMap<TensorId, Option<TensorId>>,
    ids: HashMap<&'a str, TensorId>,
    names: HashSet<String>,
    spec: GraphSpec,
}

impl<'a> Separator<'a> {
    fn new(graph: &'a Graph, segments: &'a [SegmentPlan]) -> Result<Self, GraphError> {
        let GraphSpec { tensors, ops, pools, .. } = graph.spec();
        let guests: HashSet<_> = segments.iter().map(|segment| &segment.pool).collect();
        let slowest = pools.iter().map(|pool| &pool.name).rfind(|name| !guests.contains(name));
        let names = tensors.iter().map(|tensor| &tensor.name).chain(ops.iter().map(|op| &op.name));
        let mut separator = Self {
            graph,
            segments,
            sites: sites(graph, segments)?,
            homes: index_vec![None; tensors.len()],
            host_pool: (!pools.is_empty()).then(|| slowest.cloned().unwrap_or_default()),
            twins: HashMap::new(),
            left_at_home: HashMap::new(),
            ids: graph.tensors().indices().map(|t| (&graph.tensor_spec(t).name[..], t)).collect(),
            names: names.cloned().collect(),
            spec: GraphSpec::default(),
        };
        separator.find_homes();
        for (id, tensor) in graph.tensors().iter_enumerated() {
            if tensor.writer.is_none() && graph.tensor_spec(id).view.is_none() {
                separator.declare_at_home(id, graph.tensor_spec(id).clone());
            }
        }
        Ok(separator)
    }

    fn pool(&self, site: Site) -> Option<&'a str> {
        Some(&self.segments[site?].pool)
    }

    fn previous_version(&self, id: TensorId) -> Option<TensorId> {
        Some(self.ids[self.graph.tensor_spec(id).overwrites.as_deref()?])
    }

    /// All versions of a storage have one home: a back end's pool if that writes them all, and
    /// none is an output or names a pool.
    fn find_homes(&mut self) {
        let tensors = self.graph.tensors();
        for last in tensors.indices().filter(|&id| tensors[id].overwritten_by.is_none()) {
            let versions = std::iter::successors(Some(last), |&id| self.previous_version(id));
            let versions: Vec<_> = versions.collect();
            let wish = |&id: &TensorId| {
                let is_free = !tensors[id].is_output && self.graph.tensor_spec(id).pool.is_none();
                self.pool(self.sites[tensors[id].writer.filter(|_| is_free)?])
            };
            let home = versions.iter().map(wish).reduce(|all, one| all.filter(|_| all == one));
            versions.into_iter().for_each(|id| self.homes[id] = home.flatten());
        }
    }

    /// Weights and empty tensors are at home everywhere.
    fn is_away(&self, id: TensorId, site: Site) -> bool {
        self.graph.tensors()[id].bytes > 0 && self.homes[id] != self.pool(site)
    }

    fn claim(&mut self, mut name: String) -> String {
        while !self.names.insert(name.clone()) {
            name.push('\'');
        }
        name
    }

    fn declare(&mut self, pool: Option<&str>, tensor: TensorSpec) {
        let pool = pool.map(String::from).or_else(|| self.host_pool.clone());
        self.spec.tensors.push(TensorSpec { pool, ..tensor });
    }

    fn declare_at_home(&mut self, id: TensorId, tensor: TensorSpec) {
        if tensor.pool.is_some() || self.homes[id].is_none() && tensor.overwrites.is_some() {
            self.spec.tensors.push(tensor);
        } else {
            self.declare(self.homes[id], tensor);
        }
    }

    /// The tensor as a copy writes it: in bytes of its own.
    fn unshared(&self, id: TensorId) -> TensorSpec {
        let TensorSpec { name, bytes, alignment, pool, shape, .. } =
            self.graph.tensor_spec(id).clone();
        TensorSpec { name, bytes, alignment, pool, shape, ..TensorSpec::default() }
    }

    fn twin(&mut self, id: TensorId, site: Site) -> String {
        let place = site.map_or("host".into(), |at| format!("{}#{at}", self.segments[at].backend));
        let name = self.claim(format!("{}@{place}", self.graph.tensor_spec(id).name));
        self.twins.insert((id, site), name.clone());
        name
    }

    fn copy(&mut self, from: String, to: String, phase: u32) -> OpSpec {
        let (name, kind) = (self.claim(format!("copy to {to}")), "Copy".into());
        let (reads, writes) = (vec![from], vec![to]);
        OpSpec { name, kind, reads, writes, cost: Some(0), phase, ..OpSpec::default() }
    }

    /// The name by which `op` reads a tensor, which is copied to its site if need be.
    fn fetch(&mut self, op: OpId, id: TensorId) -> String {
        let (site, own_name) = (self.sites[op], self.graph.tensor_spec(id).name.clone());
        if !self.is_away(id, site) {
            return own_name;
        }
        if let Some(name) = self.twins.get(&(id, site)) {
            return name.clone();
        }
        let name = self.twin(id, site);
        self.declare(self.pool(site), TensorSpec { name: name.clone(), ..self.unshared(id) });
        let copy = self.copy(own_name, name.clone(), self.graph.ops()[op].phase);
        self.spec.ops.push(copy);
        name
    }

    fn add(&mut self, id: OpId) {
        let (op, site) = (&self.graph.ops()[id], self.sites[id]);
        let mut spec = self.graph.op_spec(id).clone();
        spec.repeatable &= site.is_none();
        if spec.trivial && op.writes.is_empty() && op.deadlines.is_empty() {
            // It only makes a view, whose readers fetch the bytes.
            let writers = op.reads.iter().filter_map(|&read| self.graph.tensors()[read].writer);
            spec.after.extend(writers.map(|writer| self.graph.op_spec(writer).name.clone()));
            spec.reads.clear();
        } else {
            spec.reads = op.reads.iter().map(|&read| self.fetch(id, read)).collect();
        }
        // A workspace cannot name a pool, but an output that nothing reads can.
        let needs_scratch = spec.workspace > 0 && (site.is_some() || self.host_pool.is_some());
        let mut copies = Vec::new();
        for (name, &write) in spec.writes.iter_mut().zip(&op.writes) {
            let mut tensor = self.output(id, write);
            tensor.overlaps.retain(|_| !needs_scratch);
            if self.is_away(write, site) {
                *name = self.twin(write, site);
                self.declare(self.pool(site), TensorSpec { name: name.clone(), ..tensor });
                copies.extend(self.send_home(id, write, name));
            } else {
                self.declare_at_home(write, tensor);
            }
        }
        if needs_scratch {
            let name = self.claim(format!("{}:workspace", spec.name));
            let bytes = std::mem::take(&mut spec.workspace);
            spec.writes.push(name.clone());
            self.declare(self.pool(site), TensorSpec { name, bytes, ..TensorSpec::default() });
        }
        self.spec.ops.push(spec);
        self.spec.ops.extend(copies);
    }

    /// An output of `op`, sharing storage with the inputs as they are at its site.
    fn output(&mut self, op: OpId, id: TensorId) -> TensorSpec {
        let mut tensor = self.graph.tensor_spec(id).clone();
        if self.sites[op].is_some_and(|site| !self.segments[site].sub_tensors) {
            (tensor.contains, tensor.inside) = Default::default();
        }
        let parts = tensor.contains.iter_mut().chain(&mut tensor.inside).map(|p| &mut p.input);
        let overlaps = tensor.overlaps.iter_mut().map(|overlap| &mut overlap.input);
        for input in parts.chain(overlaps).chain(&mut tensor.reuses).chain(&mut tensor.overwrites) {
            *input = self.fetch(op, self.ids[&input[..]]);
        }
        tensor
    }

    /// The copy that takes what `op` wrote to its home, unless the segment goes on to overwrite it.
    fn send_home(&mut self, op: OpId, id: TensorId, twin: &str) -> Option<OpSpec> {
        let old = self
            .previous_version(id)
            .and_then(|old| self.left_at_home.remove(&old).unwrap_or(Some(old)));
        let overwriter = self.graph.tensors()[id].overwritten_by;
        if overwriter.is_some_and(|next| self.sites[next] == self.sites[op]) {
            self.left_at_home.insert(id, old);
            return None;
        }
        let overwrites = old.map(|old| self.graph.tensor_spec(old).name.clone());
        let tensor = TensorSpec { overwrites, ..self.unshared(id) };
        let copy = self.copy(twin.into(), tensor.name.clone(), self.graph.ops()[op].phase);
        self.declare_at_home(id, tensor);
        Some(copy)
    }

    fn finish(mut self) -> GraphSpec {
        let outputs = self.graph.tensors().iter_enumerated().filter(|(_, t)| t.is_output);
        self.spec.outputs = outputs.map(|(t, _)| self.graph.tensor_spec(t).name.clone()).collect();
        if let Some(host) = &self.host_pool {
            self.spec.pools.clone_from(&self.graph.spec().pools);
            for name in self.segments.iter().map(|segment| &segment.pool).chain([host]) {
                if self.spec.pools.iter().all(|pool| pool.name != *name) {
                    self.spec.pools.push(PoolSpec { name: name.clone(), capacity: None });
                }
            }
        }
        self.spec
    }
}
