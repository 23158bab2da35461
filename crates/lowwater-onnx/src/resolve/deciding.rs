//! Finds the inputs whose elements decide a shape.

use std::collections::HashSet;

use super::Resolver;
use crate::ValueId;
use crate::fold::MAX_FOLDED_ELEMENTS;

impl Resolver<'_> {
    /// Tells the runtime which inputs `needed` is computed from, if they are small enough to fold.
    pub(super) fn report_deciding_inputs(&self, needed: ValueId) {
        let mut needed = HashSet::from([needed]);
        for node in self.model.nodes.iter().rev() {
            if node.outputs.iter().flatten().any(|id| needed.contains(id)) {
                needed.extend(node.reads());
            }
        }
        let values = &self.model.values;
        if needed.iter().all(|&id| values[id].ty.elements() <= MAX_FOLDED_ELEMENTS) {
            let inputs = self.model.inputs.iter().filter(|id| needed.contains(id));
            self.reading.deciding.borrow_mut().extend(inputs.map(|&id| values[id].name.clone()));
        }
    }
}
