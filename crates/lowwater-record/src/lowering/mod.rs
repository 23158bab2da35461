//! Turns a course into a graph.
//!
//! The step's own code fixes the order of first runs, so all that is left to choose is what to
//! repeat before each unpacking. Each call is an operator. A *tick* is an operator that stands for
//! a moment: it reads the values in use then, and has the other bytes as its workspace.

mod guiding;
mod slabs;

use std::ops::Range;
use std::sync::Arc;

use index_vec::IndexVec;
use lowwater::graph::{FarSpec, Graph, GraphError, GraphSpec, OpId, OpSpec, TensorSpec};
use lowwater::size::show;

use crate::course::{CallId, Course, Event, Hold, Origin, ValueId};

/// An operator of the graph.
struct Role {
    moments: Range<usize>,
    /// A tick has none.
    call: Option<CallId>,
    reads: Vec<ValueId>,
}

/// A course as a graph. The graph's first tensors are the course's values, in order.
pub struct Lowered {
    course: Arc<Course>,
    roles: IndexVec<OpId, Role>,
    op_of: IndexVec<CallId, OpId>,
    graph: Arc<Graph>,
}

impl Lowered {
    /// `reserve` is added to the bytes of every moment. Values may be offloaded to `far`.
    pub fn new(
        course: Arc<Course>,
        reserve: u64,
        far: Option<FarSpec>,
    ) -> Result<Self, GraphError> {
        // Offloading lowers what is kept in the midst of a forward, so any call may set the peak.
        let ticked =
            far.map_or_else(|| binding_calls(&course), |_| vec![true; course.moments.len()]);
        let roles = roles(&course, &ticked);
        Self::with_roles(course, roles, reserve, far)
    }

    /// The same course with no ticks in its forward, for a solver that reads the forward's shape.
    pub fn bare(course: Arc<Course>) -> Result<Self, GraphError> {
        let roles = roles(&course, &vec![false; course.moments.len()]);
        Self::with_roles(course, roles, 0, None)
    }

    fn with_roles(
        course: Arc<Course>,
        roles: IndexVec<OpId, Role>,
        reserve: u64,
        far: Option<FarSpec>,
    ) -> Result<Self, GraphError> {
        let op_of = roles.indices().filter(|&op| roles[op].call.is_some()).collect();
        let graph = Arc::new(Graph::new(spec(&course, &roles, reserve, far))?);
        Ok(Self { course, roles, op_of, graph })
    }

    /// The graph to plan.
    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    /// An operator, and where in the user's model it comes from.
    pub fn describe(&self, op: OpId) -> String {
        let role = &self.roles[op];
        let place = describe(origin(&self.course, role.moments.end - 1));
        if is_unpacking(&self.course, role) { format!("the backward after {place}") } else { place }
    }

    /// The bytes that the user's code names at `op` without using them, and the largest such value.
    pub fn idle(&self, op: OpId) -> Option<(u64, String)> {
        let (value, total) = self.course.idle_at(self.roles[op].moments.end - 1)?;
        let value = self.course.values[value];
        let origin = &self.course.calls[value.writer?].origin;
        Some((total, format!("the {} result of {}", show(value.bytes), describe(origin))))
    }
}

fn describe(Origin { kind, module, line }: &Origin) -> String {
    let module = if module.is_empty() { String::new() } else { format!(" in {module}") };
    let line = if line.is_empty() { String::new() } else { format!(" ({line})") };
    format!("{kind}{module}{line}")
}

/// The call at `moment`, or else the writer of the value that was last unpacked by then.
fn origin(course: &Course, moment: usize) -> &Origin {
    static UNKNOWN: Origin =
        Origin { kind: String::new(), module: String::new(), line: String::new() };
    let call = course.moments[..=moment].iter().rev().find_map(|moment| match moment.event {
        Event::Call(call) => Some(call),
        Event::Unpack(value) => course.values[value?].writer,
    });
    call.map_or(&UNKNOWN, |call| &course.calls[call].origin)
}

fn is_unpacking(course: &Course, role: &Role) -> bool {
    matches!(course.moments[role.moments.start].event, Event::Unpack(_))
}

fn roles(course: &Course, is_ticked: &[bool]) -> IndexVec<OpId, Role> {
    let count = course.moments.len();
    let (mut starts, mut ends) = (vec![Vec::new(); count + 1], vec![Vec::new(); count + 1]);
    for hold in course.holds.iter().filter(|hold| !hold.moments.is_empty()) {
        starts[hold.moments.start.min(count)].push(hold.value);
        ends[hold.moments.end.min(count)].push(hold.value);
    }
    let mut in_use = std::collections::BTreeSet::new();
    let mut roles: IndexVec<OpId, Role> = IndexVec::new();
    for (at, moment) in course.moments.iter().enumerate() {
        ends[at].iter().for_each(|value| _ = in_use.remove(value));
        in_use.extend(starts[at].iter().copied());
        let tick = |also: Option<ValueId>| {
            let also = also.filter(|value| !in_use.contains(value));
            let reads = in_use.iter().copied().chain(also).collect();
            Role { moments: at..at + 1, call: None, reads }
        };
        match moment.event {
            Event::Call(call) => {
                let reads = course.calls[call].reads.to_vec();
                roles.push(Role { moments: at..at + 1, call: Some(call), reads });
                roles.extend(is_ticked[at].then(|| tick(None)));
            }
            Event::Unpack(value) => {
                let mut role = tick(value);
                // A node unpacks all its values before it works, and they make one tick.
                let joins = |last: &Role| {
                    let others = course.moments[at - 1].others;
                    is_unpacking(course, last)
                        && ends[at].is_empty()
                        && (others.before, others.peak) == (moment.others.before, others.before)
                };
                if let Some(last) = roles.raw.pop_if(|last| joins(last)) {
                    role.moments.start = last.moments.start;
                    role.reads.extend(last.reads);
                    role.reads.sort_unstable();
                    role.reads.dedup();
                }
                roles.push(role);
            }
        }
    }
    roles
}

/// Between two unpackings what is kept only grows, so a call that holds no more than a later one
/// cannot set the peak.
fn binding_calls(course: &Course) -> Vec<bool> {
    let held = course.held_bytes();
    let mut may_bind = vec![false; held.len()];
    let mut later = None;
    for (at, moment) in course.moments.iter().enumerate().rev() {
        let level = matches!(moment.event, Event::Call(_)).then(|| moment.others.peak + held[at]);
        may_bind[at] = level > later;
        later = level.map(|level| level.max(later.unwrap_or(0)));
    }
    may_bind
}

fn spec(
    course: &Course,
    roles: &IndexVec<OpId, Role>,
    reserve: u64,
    far: Option<FarSpec>,
) -> GraphSpec {
    let name = |value: &ValueId| format!("v{}", value.index());
    let is_made = |value: &&ValueId| course.values[**value].writer.is_some();
    let mut tensors: Vec<_> = course
        .values
        .iter_enumerated()
        .map(|(id, value)| TensorSpec {
            name: name(&id),
            bytes: value.bytes,
            resident: value.writer.is_none(),
            stays_near: far.is_some() && !course.may_leave(id),
            ..TensorSpec::default()
        })
        .collect();

    let forward = course.forward_moments();
    let mut ops: Vec<OpSpec> = Vec::with_capacity(roles.len());
    for (index, role) in roles.iter().enumerate() {
        let origin = origin(course, role.moments.end - 1);
        let mut op = OpSpec {
            name: format!("step_{index}"),
            kind: origin.kind.clone(),
            module: origin.module.clone(),
            reads: role.reads.iter().filter(is_made).map(name).collect(),
            cost: Some(0),
            phase: u32::from(role.moments.start >= forward),
            after: ops.last().map(|last| last.name.clone()).into_iter().collect(),
            workspace: course.moments[role.moments.end - 1].others.peak + reserve,
            ..OpSpec::default()
        };
        if let Some(call) = role.call.map(|call| &course.calls[call]) {
            let short = origin.kind.trim_start_matches("aten.").split('.').next();
            op.name = format!("{}_{index}", short.unwrap_or_default());
            op.writes = call.writes.iter().map(name).collect();
            (op.cost, op.flops) = (Some(call.work.cost), call.work.flops);
            (op.workspace, op.repeatable) = (call.workspace, call.repeatable);
            for (old, new) in call.updates().filter(|(old, _)| is_made(&old)) {
                if course.values[old].bytes == course.values[new].bytes {
                    tensors[new.index()].reuses.push(name(&old));
                }
            }
        } else if is_unpacking(course, role) {
            op.kind = format!("backward after {}", op.kind);
        }
        ops.push(op);
    }
    slabs::add(course, roles, reserve, &mut tensors, &mut ops);
    if far.is_some() {
        tensors[course.values.len()..].iter_mut().for_each(|slab| slab.stays_near = true);
        named_while_unpacking(course).for_each(|value| tensors[value.index()].stays_near = true);
    }
    spread_backward_work(course, &mut ops);
    GraphSpec { tensors, ops, far, ..GraphSpec::default() }
}

/// The values that the forward's code holds while repeats run, which no operator there reads.
fn named_while_unpacking(course: &Course) -> impl Iterator<Item = ValueId> {
    let is_unpack = |at: &usize| matches!(course.moments[*at].event, Event::Unpack(_));
    let unpacks: Vec<_> = (0..course.moments.len()).filter(is_unpack).collect();
    let named = course.holds.iter().filter(move |Hold { moments, .. }| {
        let next = unpacks.get(unpacks.partition_point(|&at| at < moments.start));
        next.is_some_and(|&at| moments.start < at && at < moments.end)
    });
    named.map(|hold| hold.value)
}

/// The backward's calls are not recorded. Its work is estimated from the forward's, and is there
/// only for what repeats add to be a share of.
fn spread_backward_work(course: &Course, ops: &mut [OpSpec]) {
    let works = || course.calls.iter().map(|call| call.work);
    let flops: u64 = works().map(|work| work.backward_flops).sum();
    let moved: u64 = works().map(|work| work.cost - work.flops).sum();
    let ticks = ops.iter_mut().filter(|op| op.phase > 0 && op.cost == Some(0));
    let ticks: Vec<_> = ticks.collect();
    let count = ticks.len() as u64;
    for op in ticks {
        (op.flops, op.cost) = (flops / count, Some((flops + 2 * moved) / count));
    }
}
