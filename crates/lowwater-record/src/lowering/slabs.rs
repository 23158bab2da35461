//! Gradients stay live while repeats run between two ticks. They become tensors here: the level
//! over time is cut into horizontal slabs, each from the tick that raises it to the one that lowers.

use index_vec::IndexVec;
use lowwater::graph::{OpId, OpSpec, TensorSpec};

use super::{Role, is_unpacking};
use crate::course::{Course, Event, ValueId};

/// The slabs that are live, lowest first, as positions among the tensors.
struct Stack<'a> {
    tensors: &'a mut Vec<TensorSpec>,
    open: Vec<usize>,
    level: u64,
}

impl Stack<'_> {
    /// `op` writes a slab, which may take the place of the tensor at `over`.
    fn raise(&mut self, op: &mut OpSpec, bytes: u64, over: Option<usize>) {
        if bytes > 0 {
            let name = format!("gradients_{}", self.tensors.len());
            let reuses = over.map(|old| self.tensors[old].name.clone()).into_iter().collect();
            op.writes.push(name.clone());
            self.open.push(self.tensors.len());
            self.tensors.push(TensorSpec { name, bytes, reuses, ..TensorSpec::default() });
            self.level += bytes;
        }
    }

    fn lower_to(&mut self, op: &mut OpSpec, level: u64) {
        while let Some(slab) = self.open.pop_if(|_| self.level > level) {
            op.reads.push(self.tensors[slab].name.clone());
            self.level -= self.tensors[slab].bytes;
            self.raise(op, level.saturating_sub(self.level), Some(slab));
        }
    }
}

pub(super) fn add(
    course: &Course,
    roles: &IndexVec<OpId, Role>,
    reserve: u64,
    tensors: &mut Vec<TensorSpec>,
    ops: &mut [OpSpec],
) {
    let mut stack = Stack { tensors, open: Vec::new(), level: 0 };
    for (index, (role, op)) in roles.iter().zip(ops).enumerate().filter(|it| it.1.0.call.is_none())
    {
        let next = roles.raw.get(index + 1).filter(|next| is_unpacking(course, next));
        let after =
            next.map_or(0, |next| course.moments[next.moments.start].others.before + reserve);
        // What is left beyond the tick's own peak was written over a value that it unpacked.
        let beyond = after.saturating_sub(op.workspace.max(stack.level));
        let unpacked = largest_unpacked(course, role);
        let in_place = unpacked.map_or(0, |value| course.values[value].bytes.min(beyond));
        op.workspace = op.workspace.saturating_sub(stack.level.max(after));
        stack.lower_to(op, after);
        stack.raise(op, after - in_place - stack.level, None);
        stack.raise(op, in_place, unpacked.map(ValueId::index));
    }
}

fn largest_unpacked(course: &Course, role: &Role) -> Option<ValueId> {
    let values = course.moments[role.moments.clone()].iter().filter_map(|it| match it.event {
        Event::Unpack(value) => value,
        Event::Call(_) => None,
    });
    values.max_by_key(|&value| course.values[value].bytes)
}
