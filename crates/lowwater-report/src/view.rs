//! What the page needs to know of one rank. `page/model.js` reads it.

use std::collections::HashMap;

use lowwater::arena::{Lifetime, lifetimes};
use lowwater::check::{CheckError, Proof, check, replay, resolve_transfers};
use lowwater::graph::OpId;
use lowwater::plan::{Direction, SegmentPlan, Transfer};
use lowwater::size::show_at_least;
use serde::Serialize;

use crate::exact::Exact;
use crate::timeline::Timeline;
use crate::{Figures, Rank, modules};

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct View<'a> {
    answer: Answer,
    ops: Vec<Operator<'a>>,
    separator: char,
    #[serde(flatten)]
    timeline: Timeline,
    peak_step: Option<usize>,
    copies: Vec<TensorCopy<'a>>,
    pools: Vec<Pool<'a>>,
    segments: Vec<Segment<'a>>,
    offloads: Vec<Offload<'a>>,
    /// A sentence on what crosses the link.
    traffic: Option<String>,
}

/// A tensor's name and bytes, its writer, and the steps that its offload starts and ends before.
#[derive(PartialEq, Serialize)]
struct Offload<'a>(&'a str, Exact, Option<usize>, usize, usize);

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    peak: Exact,
    plain_peak: Exact,
    floor: Exact,
    arena: Option<Exact>,
    budget: Option<Exact>,
    is_for_arena: bool,
    /// What the budget bounds, rounded up as the command rounds the least budget.
    least: String,
    cost: f64,
    flops: f64,
}

/// Its name, kind, module and cost. Rows are lists, since there may be a million.
#[derive(PartialEq, Serialize)]
struct Operator<'a>(&'a str, &'a str, &'a str, Exact);

/// Its name (a workspace has none), its bytes, those of them that its first step shares with dying
/// inputs, its first and last step (-1 is before the first), its pool and offset, and whether a
/// reload makes it.
#[derive(PartialEq, Serialize)]
struct TensorCopy<'a>(Option<&'a str>, Exact, Exact, i64, i64, Option<(usize, Exact)>, bool);

#[derive(PartialEq, Serialize)]
struct Pool<'a> {
    name: &'a str,
    used: Exact,
    capacity: Option<Exact>,
}

#[derive(PartialEq, Serialize)]
struct Segment<'a> {
    backend: &'a str,
    ops: Vec<usize>,
}

impl<'a> View<'a> {
    pub fn new(rank: &'a Rank, schedule: &[OpId]) -> Result<Self, CheckError> {
        let graph = rank.graph;
        let proof = check(graph, rank.plan)?;
        let transfers = resolve_transfers(graph, rank.plan)?;
        let offloads = transfers.iter().filter(|it| it.direction == Direction::Offload).map(|it| {
            let (spec, writer) = (graph.tensor_spec(it.tensor), graph.tensors()[it.tensor].writer);
            Offload(&spec.name, Exact(spec.bytes), writer.map(OpId::index), it.start, it.wait)
        });
        let (paths, separator) = modules::paths(graph);
        let ops = graph.spec().ops.iter().zip(graph.ops()).zip(paths);
        let pools = graph.pools().iter().filter_map(|pool| {
            let used = Exact(*proof.pool_bytes.as_ref()?.get(&pool.name)?);
            Some(Pool { name: &pool.name, used, capacity: pool.capacity.map(Exact) })
        });
        let pools: Vec<_> = pools.collect();
        Ok(Self {
            answer: answer(rank, &proof)?,
            ops: ops
                .map(|((spec, op), path)| Operator(&spec.name, &spec.kind, path, Exact(op.cost)))
                .collect(),
            separator,
            timeline: Timeline::new(rank, schedule, &transfers),
            peak_step: proof.peak_step,
            copies: copies(rank, schedule, &transfers, &pools),
            pools,
            segments: segments(rank),
            offloads: offloads.collect(),
            traffic: proof.traffic.map(|traffic| traffic.to_string()),
        })
    }
}

fn answer(rank: &Rank, proof: &Proof) -> Result<Answer, CheckError> {
    let figures = rank.figures.unwrap_or(Figures {
        peak_bytes: proof.peak_bytes,
        plain_peak_bytes: replay(rank.unplanned, rank.unplanned.plain_order())?.peak_bytes,
        floor_bytes: rank.unplanned.floor().0,
        added_cost: proof.added_cost,
        added_flops: proof.added_flops,
    });
    let arena = rank.plan.arena_bytes.filter(|_| proof.pool_bytes.is_some());
    Ok(Answer {
        peak: Exact(figures.peak_bytes),
        plain_peak: Exact(figures.plain_peak_bytes),
        floor: Exact(figures.floor_bytes),
        arena: arena.map(Exact),
        least: show_at_least(arena.filter(|_| rank.is_for_arena).unwrap_or(figures.peak_bytes)),
        budget: rank.budget_bytes.map(Exact),
        is_for_arena: rank.is_for_arena,
        cost: figures.added_cost,
        flops: figures.added_flops,
    })
}

fn copies<'a>(
    rank: &Rank<'a>,
    schedule: &[OpId],
    transfers: &[Transfer],
    pools: &[Pool],
) -> Vec<TensorCopy<'a>> {
    let pools: HashMap<_, _> = pools.iter().map(|pool| pool.name).zip(0..).collect();
    let places: HashMap<_, _> = (rank.plan.placements.iter().flatten())
        .map(|it| ((it.tensor.as_deref(), it.step), (pools[it.pool.as_str()], Exact(it.offset))))
        .collect();
    let copy = |Lifetime { tensor, bytes, first, last, is_reloaded, shares }| {
        let name = tensor.map(|id| rank.graph.tensor_spec(id).name.as_str());
        let shared = shares.iter().map(|(_, share)| share.bytes).sum::<u64>().min(bytes);
        let place = places.get(&(name, first)).copied();
        let [first, last] = [first, last].map(|step| step.map_or(-1, |step| step as i64));
        TensorCopy(name, Exact(bytes), Exact(shared), first, last, place, is_reloaded)
    };
    lifetimes(rank.graph, schedule, transfers).into_iter().map(copy).collect()
}

fn segments<'a>(rank: &'a Rank) -> Vec<Segment<'a>> {
    let ids: HashMap<_, _> = rank.graph.spec().ops.iter().map(|op| &op.name).zip(0..).collect();
    let segment = |segment: &'a SegmentPlan| Segment {
        backend: &segment.backend,
        ops: segment.ops.iter().filter_map(|name| ids.get(name).copied()).collect(),
    };
    rank.plan.segments.iter().map(segment).collect()
}
