//! Resolves the names in a spec, and refuses what the memory model does not define.

use std::collections::{HashMap, HashSet};

use index_vec::{IndexVec, index_vec};

use super::{GraphError, GraphSpec, Op, OpId, Tensor, TensorId, share};

type Tensors = IndexVec<TensorId, Tensor>;
type Ops = IndexVec<OpId, Op>;

pub(super) fn resolve(spec: &GraphSpec) -> Result<(Tensors, Ops), GraphError> {
    let mut builder = Builder::new(spec)?;
    builder.resolve_views()?;
    builder.resolve_ops()?;
    builder.resolve_outputs()?;
    builder.resolve_overwrites()?;
    super::collective::resolve(spec, &builder.op_ids, &mut builder.tensors, &mut builder.ops)?;
    builder.link_readers();
    builder.resolve_reuse()?;
    builder.free_resident_versions();
    builder.tensors.iter_mut().for_each(|tensor| tensor.may_leave &= tensor.bytes > 0);
    share::resolve(spec, &builder.tensor_ids, &builder.ops, &mut builder.tensors)?;
    Ok((builder.tensors, builder.ops))
}

struct Builder<'a> {
    spec: &'a GraphSpec,
    tensor_ids: HashMap<&'a str, TensorId>,
    op_ids: HashMap<&'a str, OpId>,
    /// The tensor that owns each tensor's bytes: itself, unless it is a view.
    storage: IndexVec<TensorId, TensorId>,
    tensors: Tensors,
    ops: Ops,
}

impl<'a> Builder<'a> {
    fn new(spec: &'a GraphSpec) -> Result<Self, GraphError> {
        let mut tensor_ids = HashMap::with_capacity(spec.tensors.len());
        let mut tensors = Tensors::new();
        for tensor in &spec.tensors {
            if tensor.alignment.is_some_and(|a| !a.is_power_of_two()) {
                let cause = "has an alignment that is not a power of two";
                return Err(GraphError::tensor(&tensor.name, cause));
            }
            let bytes = if tensor.resident || tensor.view.is_some() { 0 } else { tensor.bytes };
            let may_leave = spec.far.is_some() && !tensor.stays_near;
            let id = tensors.push(Tensor { bytes, may_leave, ..Tensor::default() });
            if tensor_ids.insert(tensor.name.as_str(), id).is_some() {
                return Err(GraphError::tensor(&tensor.name, "is declared twice"));
            }
        }
        let mut op_ids = HashMap::with_capacity(spec.ops.len());
        for (index, op) in spec.ops.iter().enumerate() {
            if op_ids.insert(op.name.as_str(), OpId::new(index)).is_some() {
                return Err(GraphError::op(&op.name, "is declared twice"));
            }
        }
        let storage = tensors.indices().collect();
        Ok(Self { spec, tensor_ids, op_ids, storage, tensors, ops: Ops::new() })
    }

    /// Looks up `name`. An error's cause starts with `verb`.
    fn tensor(&self, verb: &str, name: &str) -> Result<TensorId, String> {
        let missing = || format!("{verb} {name:?}, which is not among the tensors");
        self.tensor_ids.get(name).copied().ok_or_else(missing)
    }

    fn resolve_views(&mut self) -> Result<(), GraphError> {
        for (index, tensor) in self.spec.tensors.iter().enumerate() {
            let Some(view) = &tensor.view else { continue };
            let fault = |cause| GraphError::tensor(&tensor.name, cause);
            let parent = self.tensor("is a view of", &view.parent).map_err(fault)?;
            let room = self.spec.tensors[parent.index()].bytes;
            if view.offset.saturating_add(tensor.bytes) > room {
                return Err(fault(format!("ends past the {room} bytes of {:?}", view.parent)));
            }
            self.storage[index] = parent;
        }
        // Each round doubles the distance followed, so this is enough for any chain.
        for _ in 0..=self.storage.len().max(1).ilog2() {
            for index in 0..self.storage.len() {
                self.storage[index] = self.storage[self.storage[index]];
            }
        }
        let looped = self.storage.iter().find(|t| self.spec.tensors[t.index()].view.is_some());
        match looped.map(|t| &self.spec.tensors[t.index()].name) {
            Some(name) => Err(GraphError::tensor(name, "is a view of itself")),
            None => Ok(()),
        }
    }

    fn resolve_ops(&mut self) -> Result<(), GraphError> {
        for op in &self.spec.ops {
            let id = self.ops.next_idx();
            let fault = |cause| GraphError::op(&op.name, cause);
            let mut reads = Vec::new();
            for name in &op.reads {
                reads.push(self.storage[self.tensor("reads", name).map_err(fault)?]);
            }
            let mut writes = Vec::new();
            for name in &op.writes {
                writes.push(self.claim(id, name).map_err(fault)?);
            }
            let mut after = Vec::new();
            for name in &op.after {
                let missing = || fault(format!("comes after {name:?}, which is not an operator"));
                after.push(*self.op_ids.get(name.as_str()).ok_or_else(missing)?);
            }
            self.ops.push(Op {
                reads,
                writes,
                cost: op.cost.unwrap_or(op.flops.max(1)),
                flops: op.flops,
                workspace: op.workspace,
                repeatable: op.repeatable,
                phase: op.phase,
                after,
                deadlines: Vec::new(),
            });
        }
        Ok(())
    }

    /// Makes `writer` the only writer of the tensor `name`.
    fn claim(&mut self, writer: OpId, name: &str) -> Result<TensorId, String> {
        let id = self.tensor("writes", name)?;
        let declared = &self.spec.tensors[id.index()];
        if declared.resident || declared.view.is_some() {
            let what = if declared.resident { "resident" } else { "a view" };
            return Err(format!("writes {name:?}, which is {what}; write a new version instead"));
        }
        match self.tensors[id].writer.replace(writer) {
            Some(other) => {
                let other = &self.spec.ops[other.index()].name;
                Err(format!("writes {name:?}, which operator {other:?} already writes"))
            }
            None => Ok(id),
        }
    }

    fn resolve_outputs(&mut self) -> Result<(), GraphError> {
        for name in &self.spec.outputs {
            let missing = || GraphError::tensor(name, "is an output, but not among the tensors");
            let id = *self.tensor_ids.get(name.as_str()).ok_or_else(missing)?;
            self.tensors[self.storage[id]].is_output = true;
        }
        Ok(())
    }

    fn resolve_overwrites(&mut self) -> Result<(), GraphError> {
        for (index, tensor) in self.spec.tensors.iter().enumerate() {
            let Some(name) = &tensor.overwrites else { continue };
            let fault = |cause| GraphError::tensor(&tensor.name, cause);
            let refuse = |why| Err(fault(format!("overwrites {name:?}, {why}")));
            let old = self.tensor("overwrites", name).map_err(fault)?;
            let Some(writer) = self.tensors[index].writer else {
                return refuse("but nothing writes it");
            };
            if self.ops[writer].repeatable {
                let cause = format!("overwrites {name:?}, so it cannot be repeatable");
                return Err(GraphError::op(&self.spec.ops[writer.index()].name, cause));
            }
            if self.storage[old] != old || self.spec.tensors[old.index()].bytes != tensor.bytes {
                return refuse("which is a view or has another size");
            }
            if self.tensors[old].is_output {
                return refuse("which is a graph output");
            }
            if !tensor.reuses.is_empty() {
                return refuse("so it cannot also reuse an input");
            }
            if self.tensors[old].overwritten_by.replace(writer).is_some() {
                return refuse("which another tensor already overwrites");
            }
            self.ops[writer].reads.push(old);
            self.tensors[index].reuses.push(old);
        }
        Ok(())
    }

    fn link_readers(&mut self) {
        for (id, op) in self.ops.iter_mut_enumerated() {
            op.reads.sort_unstable();
            op.reads.dedup();
            for &read in &op.reads {
                self.tensors[read].readers.push(id);
                op.deadlines.extend(self.tensors[read].overwritten_by.filter(|&by| by != id));
            }
        }
    }

    fn resolve_reuse(&mut self) -> Result<(), GraphError> {
        let mut offered = HashSet::new();
        for (index, tensor) in self.spec.tensors.iter().enumerate() {
            let fault = |cause| GraphError::tensor(&tensor.name, cause);
            for name in &tensor.reuses {
                let refuse = |why| Err(fault(format!("reuses {name:?}, {why}")));
                let input = self.tensor("reuses", name).map_err(fault)?;
                let reads_it = |op: &OpId| self.ops[*op].reads.binary_search(&input).is_ok();
                let Some(writer) = self.tensors[index].writer.filter(reads_it) else {
                    return refuse("which is not a whole input of its writer");
                };
                if self.spec.tensors[input.index()].resident {
                    return refuse("which is resident");
                }
                if self.tensors[input].bytes < tensor.bytes {
                    return refuse("which is smaller");
                }
                if self.tensors[input].overwritten_by == Some(writer)
                    || !offered.insert((writer, input))
                {
                    return refuse("which its writer already reuses");
                }
                self.tensors[index].reuses.push(input);
            }
        }
        Ok(())
    }

    /// A later version of a weight is still the weight: it costs nothing, and lends no storage.
    fn free_resident_versions(&mut self) {
        let mut next_version: IndexVec<TensorId, _> = index_vec![None; self.tensors.len()];
        for (id, tensor) in self.tensors.iter_enumerated() {
            if self.spec.tensors[id.index()].overwrites.is_some() {
                next_version[tensor.reuses[0]] = Some(id);
            }
        }
        let mut outside: IndexVec<TensorId, _> = index_vec![false; self.tensors.len()];
        for first in self.tensors.indices().filter(|t| self.spec.tensors[t.index()].resident) {
            for version in std::iter::successors(Some(first), |&t| next_version[t]) {
                outside[version] = true;
            }
        }
        for (id, tensor) in self.tensors.iter_mut_enumerated() {
            if outside[id] {
                tensor.bytes = 0;
            } else {
                tensor.reuses.retain(|&input| !outside[input]);
            }
        }
    }
}
