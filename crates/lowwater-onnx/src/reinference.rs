//! Infers again what new sizes have changed, once for all nodes that are alike.
//!
//! A run has pushed the model out of the cache. So this keeps to a few flat lists, and does not
//! write into the model those folded values that only other folds read.

use std::sync::Arc;

use index_vec::IndexVec;
use rustc_hash::FxHashMap;

use crate::fold::{self, Known};
use crate::infer::{self, Call, Gap};
use crate::{Data, Mark, Model, Node, OnnxError, Outlines, TensorType, Value, ValueId};

/// What is kept of a value from one replay to the next.
#[derive(Clone, Debug)]
pub(crate) struct State {
    /// Whether some reader may not have seen it yet. Only a whole replay clears this.
    pub is_changed: bool,
    is_constant: bool,
    /// What it is, while the model has what it was.
    unwritten: Option<Arc<Value>>,
}

impl State {
    pub fn new(value: &Value) -> Self {
        Self { is_changed: false, is_constant: value.constant.is_some(), unwritten: None }
    }
}

type Outcome = (Mark, Arc<Value>);

fn outcome(ty: TensorType, constant: Option<Data>) -> Outcome {
    let value = Value { name: String::new(), ty, constant };
    (Mark::of(&value, true), value.into())
}

pub(crate) struct Reinference<'a> {
    pub model: &'a mut Model,
    states: &'a mut IndexVec<ValueId, State>,
    /// The outputs of the nodes so far, by their keys.
    outcomes: FxHashMap<u64, Arc<[Outcome]>>,
}

impl<'a> Reinference<'a> {
    pub fn new(model: &'a mut Model, states: &'a mut IndexVec<ValueId, State>) -> Self {
        Self { model, states, outcomes: FxHashMap::default() }
    }

    pub fn is_stale(&self, mut reads: impl Iterator<Item = ValueId>) -> bool {
        reads.any(|id| self.states[id].is_changed)
    }

    /// Brings the model's entry for `id` up to date.
    pub fn write(&mut self, id: ValueId) {
        if let Some(new) = self.states[id].unwritten.take() {
            self.model.values[id].take_on(&new);
        }
    }

    pub fn set(&mut self, id: ValueId, ty: TensorType, constant: Option<Data>) {
        self.note(id, &outcome(ty, constant));
        self.write(id);
    }

    fn note(&mut self, id: ValueId, (mark, value): &Outcome) {
        if std::mem::replace(&mut self.model.marks[id], *mark) == *mark {
            return;
        }
        let (was_constant, is_constant) = (self.states[id].is_constant, value.constant.is_some());
        self.states[id] = State { is_changed: true, is_constant, unwritten: Some(value.clone()) };
        if !(was_constant && is_constant) {
            self.write(id);
        }
    }

    /// Infers `node`, which has this `number` in `outlines`. Returns whether it could.
    pub fn infer(
        &mut self,
        node: &Node,
        outlines: &Outlines,
        number: usize,
    ) -> Result<bool, OnnxError> {
        let [reads, outputs] = outlines.operands(number);
        let key = outlines.key(number, reads.iter().map(|&id| self.model.marks[id]));
        let outcomes = match self.outcomes.get(&key) {
            Some(outcomes) => outcomes.clone(),
            None => match self.infer_anew(node, key)? {
                Some(outcomes) => outcomes,
                None => return Ok(false),
            },
        };
        outputs.iter().zip(&*outcomes).for_each(|(&id, outcome)| self.note(id, outcome));
        if outputs.iter().any(|&id| !self.states[id].is_constant) {
            reads.iter().for_each(|&id| self.write(id));
        }
        Ok(true)
    }

    fn infer_anew(&mut self, node: &Node, key: u64) -> Result<Option<Arc<[Outcome]>>, OnnxError> {
        node.reads().for_each(|id| self.write(id));
        let known = Known::default();
        let call = Call::new(node, node.outputs.len(), &self.model.values, &known);
        let types: Vec<_> = match infer::output_types(&call) {
            Ok(types) => types.into_iter().map(Some).collect(),
            Err(Gap::Invalid(cause)) => return Err(OnnxError::invalid(node, cause)),
            Err(Gap::Unknown(_)) => return Ok(None),
        };
        let folded = fold::outputs(&call, &types);
        let may_rest_on_weights = folded.is_some() || call.has_read_many.get();
        let mut folded = folded.into_iter().flatten();
        let outcomes = node.outputs.iter().zip(types).filter_map(|(id, ty)| {
            let constant = folded.next();
            id.and(ty).map(|ty| outcome(ty, constant))
        });
        let outcomes: Arc<[_]> = outcomes.collect();
        if !(may_rest_on_weights && node.reads().any(|id| self.model.marks[id].is_of_weight())) {
            self.outcomes.insert(key, outcomes.clone());
        }
        Ok(Some(outcomes))
    }
}
