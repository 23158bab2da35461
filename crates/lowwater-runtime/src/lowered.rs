//! A model whose every node has a kernel, and which can take on other sizes.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use index_vec::{IndexSlice, IndexVec, index_vec};
use lowwater_kernels::Packing;
use lowwater_onnx::{Mark, Marks, Model, Node, Outlines, Value, ValueId};
use rustc_hash::FxHashMap;

use crate::RuntimeError;
use crate::backend::{Backends, Kernel, Orders};
use crate::editor::{Derived, Editor};
use crate::weights::{Weights, identity};

/// A node of the lowered model. It runs once for each of its steps.
pub(crate) struct Operator {
    pub is_guest: bool,
    pub backend: &'static str,
    pub has_sub_tensors: bool,
    pub kernel: Kernel,
}

pub(crate) struct Lowered {
    pub model: Model,
    /// One for each node.
    pub operators: Vec<Operator>,
    /// For each view, the value that owns its bytes. Planning finds these.
    pub owners: FxHashMap<ValueId, ValueId>,
    derived: Vec<Derived>,
    /// Constants on whose elements the lowering rests.
    used_up: HashSet<ValueId>,
    shared: Orders,
    /// Whether it serves one set of sizes only.
    is_rigid: bool,
    /// Made when other sizes are first met.
    outline: OnceLock<(Marks, Outlines)>,
}

/// A node of a rearranged model.
pub(crate) enum Member {
    /// The one at this position.
    Old(usize),
    New(Box<(Node, Operator)>),
}

/// For each value of the model before it was lowered, its id in a larger one.
pub(crate) type Origins = IndexSlice<ValueId, [ValueId]>;

impl Lowered {
    pub fn new(
        Editor { model, derived, used_up, .. }: Editor,
        is_guest: impl Fn(&Node) -> bool,
        backends: Backends,
        weights: &Weights,
    ) -> Result<Self, RuntimeError> {
        let held = |id| Some((id, weights.order(&identity(&model.values[id])?)?));
        let shared = model.nodes.iter().flat_map(Node::reads).filter_map(held).collect();
        let (operators, owners, outline) = Default::default();
        let mut lowered =
            Self { model, operators, owners, derived, used_up, shared, is_rigid: false, outline };
        let operator = |node| lowered.operator(node, is_guest(node), backends);
        lowered.operators = lowered.model.nodes.iter().map(operator).collect::<Result<_, _>>()?;

        // A weight is held once: as its first product wants it, or failing that as the file has it.
        for may_pack in [true, false] {
            let disputed = lowered.disputed();
            let orders = disputed.iter().map(|(&id, &packing)| (id, may_pack.then_some(packing)));
            lowered.shared.extend(orders);
            for index in 0..lowered.operators.len() {
                if lowered.model.nodes[index].reads().any(|id| disputed.contains_key(&id)) {
                    lowered.operators[index] = lowered.renewed(index, backends)?;
                }
            }
        }
        Ok(lowered)
    }

    /// The same values with other nodes, for today's sizes only.
    pub fn rearranged(
        &self,
        members: Vec<Member>,
        backends: Backends,
    ) -> Result<Self, RuntimeError> {
        let member = |member: Member| match member {
            Member::Old(index) => {
                Ok((self.model.nodes[index].clone(), self.renewed(index, backends)?))
            }
            Member::New(pair) => Ok(*pair),
        };
        let (nodes, operators) =
            members.into_iter().map(member).collect::<Result<_, RuntimeError>>()?;
        let (owners, derived, used_up, outline) = Default::default();
        let (model, shared) = (Model { nodes, ..self.model.clone() }, self.shared.clone());
        Ok(Self { model, operators, owners, derived, used_up, shared, is_rigid: true, outline })
    }

    pub fn owner(&self, id: ValueId) -> ValueId {
        *self.owners.get(&id).unwrap_or(&id)
    }

    fn operator(
        &self,
        node: &Node,
        is_guest: bool,
        backends: Backends,
    ) -> Result<Operator, RuntimeError> {
        let backend = backends.get(is_guest);
        let kernel = backend.kernel(&self.model, node, &self.shared);
        let kernel = kernel.map_err(|cause| refusal(&self.model, node, cause, backends))?;
        let has_sub_tensors = backend.has_sub_tensors();
        Ok(Operator { is_guest, backend: backend.name(), has_sub_tensors, kernel })
    }

    fn renewed(&self, index: usize, backends: Backends) -> Result<Operator, RuntimeError> {
        self.operator(&self.model.nodes[index], self.operators[index].is_guest, backends)
    }

    /// The constants that are wanted in several orders, each with the first packing among those.
    fn disputed(&self) -> HashMap<ValueId, Packing> {
        let model = &self.model;
        let inputs = model.nodes.iter().zip(&self.operators).flat_map(|(node, operator)| {
            let inputs = node.inputs.iter().enumerate();
            inputs.filter_map(|(position, &id)| Some((id?, operator.kernel.packing(position))))
        });
        let mut wishes: HashMap<_, Vec<_>> = HashMap::new();
        for (id, packing) in inputs.chain(model.outputs.iter().map(|&(_, id)| (id, None))) {
            if let Some(identity) = identity(&model.values[id]) {
                wishes.entry(identity).or_default().push((id, packing));
            }
        }
        let split = wishes.values().filter(|all| all.iter().any(|wish| wish.1 != all[0].1));
        let settled = split.flat_map(|all| {
            let first = all.iter().find_map(|wish| wish.1).expect("one of two orders is a packing");
            all.iter().map(move |&(id, _)| (id, first))
        });
        settled.collect()
    }

    /// The values that are not what they are in `whole`, with their ids there.
    fn differences(&self, whole: &Model, origins: &Origins) -> Vec<(ValueId, ValueId)> {
        let outline = || (Mark::all(&self.model), Outlines::new(&self.model.nodes));
        let marks = &self.outline.get_or_init(outline).0;
        let pairs = origins.iter_enumerated().map(|(id, &origin)| (id, origin));
        pairs.filter(|&(id, origin)| marks[id] != whole.marks[origin]).collect()
    }

    /// Whether lowering would choose the same nodes at the sizes that a trace's model has now.
    pub fn suits(&self, whole: &Model, origins: &Origins) -> bool {
        self.differences(whole, origins).into_iter().all(|(id, origin)| {
            let (old, new) = (&self.model.values[id], &whole.values[origin]);
            let kinds = |value: &Value| (value.ty.element, value.constant.is_some());
            let [before, after] = [old, new].map(|it| it.ty.shape.iter().map(|&size| size.min(2)));
            let is_used_up = old.constant.is_some() && self.used_up.contains(&id);
            kinds(old) == kinds(new) && before.eq(after) && !self.is_rigid && !is_used_up
        })
    }

    /// Takes on the sizes of a model that it suits. Returns which values have changed, and which
    /// operators are new.
    pub fn resize(
        &mut self,
        whole: &Model,
        origins: &Origins,
        backends: Backends,
    ) -> Result<(IndexVec<ValueId, bool>, Vec<bool>), RuntimeError> {
        let differences = self.differences(whole, origins);
        let (mut marks, outlines) = self.outline.take().expect("the differences have needed it");
        let mut changed = index_vec![false; marks.len()];
        for (id, origin) in differences {
            self.model.values[id].take_on(&whole.values[origin]);
            (marks[id], changed[id]) = (whole.marks[origin], true);
        }
        for derived @ &Derived { id, from, .. } in &self.derived {
            if changed[from] {
                self.model.values[id].ty.shape = derived.shape(&self.model);
                (marks[id], changed[id]) = (Mark::of(&self.model.values[id], false), true);
            }
        }
        for (&view, &owner) in &self.owners {
            changed[view] |= changed[owner];
        }
        // Nodes that are alike share a kernel, unless it may rest on the elements of a weight.
        let mut kernels: FxHashMap<u64, Kernel> = FxHashMap::default();
        let mut renewed = vec![false; self.operators.len()];
        for (index, is_renewed) in renewed.iter_mut().enumerate() {
            let operands = || outlines.operands(index).into_iter().flatten();
            *is_renewed = operands().any(|&id| changed[id]);
            if !*is_renewed {
                continue;
            }
            let key = outlines.key(index, operands().map(|&id| marks[id]));
            if let Some(kernel) = kernels.get(&key) {
                self.operators[index].kernel = kernel.clone();
                continue;
            }
            self.operators[index] = self.renewed(index, backends)?;
            let kernel = &self.operators[index].kernel;
            if kernel.packed.is_none() && !operands().any(|&id| marks[id].is_of_weight()) {
                kernels.insert(key, kernel.clone());
            }
        }
        self.outline = (marks, outlines).into();
        Ok((changed, renewed))
    }
}

/// Blames the first node of a segment that the guest refuses alone, or else `node` itself.
fn refusal(model: &Model, node: &Node, cause: String, backends: Backends) -> RuntimeError {
    let Backends { host, guest } = backends;
    for member in node.bodies.iter().flat_map(|body| &body.nodes) {
        if let (Err(first), Err(second)) =
            (host.accepts(model, member), guest.accepts(model, member))
        {
            let cause = format!("{}: {first}; {}: {second}", host.name(), guest.name());
            return RuntimeError::unsupported(model, member, cause);
        }
    }
    RuntimeError::unsupported(model, node, cause)
}
