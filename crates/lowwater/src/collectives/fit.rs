//! Plans every rank under one order, and looks for another order if a budget is missed.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::sort::Sorted;
use super::twins::first_twins;
use super::{Job, Order, alternatives};
use crate::check::replay;
use crate::graph::{Graph, OpId};
use crate::schedule::{self, Goal, Options, PlanError};
use crate::work::random::Random;

/// Orders are compared at this share of the effort. The winner is then planned at all of it.
const TRIAL_EFFORT: f64 = 0.05;

/// The operators that all trials may plan together, counting each rank as `RANK_OVERHEAD` more.
const TRIAL_OPERATORS: usize = 60_000;
const RANK_OVERHEAD: usize = 25;

/// Enough for the given order, the ranks' compromise, and the wishes of the two largest.
const MIN_TRIALS: usize = 4;

/// What planning one rank under one order gave.
#[derive(Clone, Debug)]
pub struct Attempt<T> {
    /// The caller's result.
    pub value: T,
    /// How far the least budget that works is above the one asked for. 0 is a fit.
    pub excess_bytes: u64,
}

/// The first order found in which every rank fits, or else the one with the least excess.
#[derive(Clone, Debug)]
pub struct Fitted<T> {
    /// The order.
    pub order: Order,
    /// Each rank's attempt under it.
    pub ranks: Vec<Attempt<T>>,
    /// For each rank, a peak that no schedule beats under any order.
    pub bound_bytes: Vec<u64>,
}

impl<T> Fitted<T> {
    fn excess_bytes(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.excess_bytes).max().unwrap_or(0)
    }
}

impl Job<'_> {
    /// Calls `plan_rank` with each rank, its graph with an order's edges, and its options.
    ///
    /// Ranks that would get the same graph, keys and groups aside, share one call and its result.
    /// The deadline is for the whole job. A percentage is of the peak of a graph as it was given.
    pub fn fit<T: Clone, E>(
        &self,
        options: &Options,
        plan_rank: impl Fn(usize, &Graph, &Options) -> Result<Attempt<T>, E>,
    ) -> Result<Fitted<T>, E> {
        let twins = first_twins(self.merged.graphs);
        let distinct = (0..twins.len()).filter(|&rank| twins[rank] == rank).collect();
        let fitter = Fitter { job: self, options, plan_rank, twins, distinct };
        let mut best = fitter.plan_all(self.order(), 1.0)?;
        let is_order_to_blame = |(rank, edges): (&Attempt<T>, &Vec<_>)| {
            rank.excess_bytes == best.excess_bytes() && !edges.is_empty()
        };
        if best.excess_bytes() == 0
            || !best.ranks.iter().zip(&best.order.edges).any(is_order_to_blame)
        {
            return Ok(best);
        }
        let wishes = fitter.wishes();
        let winner = fitter.search(&wishes)?;
        for effort in [1.0, TRIAL_EFFORT] {
            if best.excess_bytes() > 0 {
                let other = fitter.plan_all(&winner, effort)?;
                best = std::cmp::min_by_key(best, other, Fitted::excess_bytes);
            }
        }
        Ok(Fitted { bound_bytes: wishes.iter().map(|wish| wish.bound_bytes).collect(), ..best })
    }
}

struct Fitter<'a, F> {
    job: &'a Job<'a>,
    options: &'a Options<'a>,
    plan_rank: F,
    /// The first twin of each rank.
    twins: Vec<usize>,
    /// The ranks that are their own first twin.
    distinct: Vec<usize>,
}

/// The best order so far, and the rank that is furthest from its budget there.
struct Leader {
    sorted: Sorted,
    excess_bytes: u64,
    worst_rank: usize,
}

/// The excess of a first twin with some edges. Many orders look the same to one rank.
type Known = HashMap<(usize, Vec<[OpId; 2]>), u64>;

impl<'a, T: Clone, E, F: Fn(usize, &Graph, &Options) -> Result<Attempt<T>, E>> Fitter<'a, F> {
    fn graphs(&self) -> &'a [&'a Graph] {
        self.job.merged.graphs
    }

    /// The options of the next of `calls` that share the time left.
    fn options(&self, effort: f64, calls: usize) -> Options<'a> {
        self.options.with_limits(self.options.limits.scaled(effort).first_of(calls))
    }

    fn plan(&self, rank: usize, edges: &[[OpId; 2]], effort: f64) -> Result<Attempt<T>, E> {
        let graph = self.graphs()[rank];
        let to_come = self.distinct.len() - self.distinct.partition_point(|&it| it <= rank);
        let options = self.options(effort, 1 + to_come);
        if edges.is_empty() {
            return (self.plan_rank)(rank, graph, &options);
        }
        let baseline_bytes = replay(graph, graph.plain_order()).ok().map(|proof| proof.peak_bytes);
        let ordered = graph.with_edges(edges).expect("a topological order's edges make no cycle");
        (self.plan_rank)(rank, &ordered, &Options { baseline_bytes, ..options })
    }

    fn plan_all(&self, order: &Order, effort: f64) -> Result<Fitted<T>, E> {
        let (mut ranks, mut planned_for) = (Vec::<Attempt<T>>::new(), HashMap::new());
        for (rank, edges) in order.edges.iter().enumerate() {
            let first = *planned_for.entry((self.twins[rank], edges)).or_insert(rank);
            ranks.push(if first < rank {
                ranks[first].clone()
            } else {
                self.plan(rank, edges, effort)?
            });
        }
        Ok(Fitted {
            order: order.clone(),
            ranks,
            bound_bytes: self.graphs().iter().map(|graph| graph.floor().0).collect(),
        })
    }

    fn wishes(&self) -> Vec<schedule::order::Order> {
        let mut wishes = Vec::new();
        for (graph, &twin) in self.graphs().iter().zip(&self.twins) {
            wishes.push(wishes.get(twin).cloned().unwrap_or_else(|| self.wish(graph)));
        }
        wishes
    }

    /// The schedule with the least peak, if the rank could ignore the others.
    fn wish(&self, graph: &Graph) -> schedule::order::Order {
        let options = self.options(TRIAL_EFFORT, 2 * self.distinct.len());
        let once = schedule::order::search(graph, &options);
        if graph.ops().iter().all(|op| !op.repeatable) {
            return once;
        }
        // Nothing fits in no bytes, and the refusal has both the least peak and a bound.
        let goal = Goal::Budget(0);
        match schedule::plan(graph, &Options { goal, known: Some(&once.schedule), ..options }) {
            Err(PlanError::CannotFit(short) | PlanError::NoFitFound(short)) => {
                let (peak_bytes, bound_bytes) = (short.least_bytes, short.bound_bytes);
                schedule::order::Order { schedule: short.least.schedule, peak_bytes, bound_bytes }
            }
            _ => schedule::order::Order { bound_bytes: graph.floor().0, ..once },
        }
    }

    /// Tries the likely orders, and then either all the others or a walk from the best.
    fn search(&self, wishes: &[schedule::order::Order]) -> Result<Order, E> {
        let job = &self.job.merged;
        let size: usize = job.graphs.iter().map(|graph| graph.ops().len() + RANK_OVERHEAD).sum();
        let trials = (TRIAL_OPERATORS / size).max(MIN_TRIALS);

        let wish_of = |rank: usize| (rank, wishes[rank].schedule.as_slice());
        let mut largest_first = self.distinct.clone();
        largest_first.sort_by_key(|&rank| Reverse(wishes[rank].peak_bytes));
        let given = job.graphs.iter().map(|graph| graph.plain_order()).enumerate();
        let shared = [
            alternatives::following(job, given),
            alternatives::following(job, (0..wishes.len()).map(wish_of)),
        ];
        let own = largest_first.iter().map(|&rank| alternatives::following(job, [wish_of(rank)]));
        let all = alternatives::all(job, trials);
        let walk_length = if all.is_some() { 0 } else { trials - MIN_TRIALS };
        let likely = shared.into_iter().chain(own).take(MIN_TRIALS.max(trials / 4));
        let mut listed = likely.chain(all.into_iter().flatten());

        let mut leader =
            Leader { sorted: self.job.first.clone(), excess_bytes: u64::MAX, worst_rank: 0 };
        let (mut known, mut random, mut walk) = (Known::new(), Random::new(0), 0..walk_length);
        let mut next = Some(self.job.first.clone());
        while let Some(sorted) = next {
            leader = self.challenge(leader, sorted, &mut known)?;
            if leader.excess_bytes == 0 || self.options.limits.is_out_of_time() {
                break;
            }
            let step =
                |_| alternatives::nearby(job, &leader.sorted, leader.worst_rank, &mut random);
            next = listed.next().or_else(|| walk.next().map(step));
        }
        Ok(leader.sorted.order)
    }

    /// A tie goes to the challenger, so that a walk can cross level ground.
    fn challenge(&self, leader: Leader, sorted: Sorted, known: &mut Known) -> Result<Leader, E> {
        let (mut excess_bytes, mut worst_rank) = (0, leader.worst_rank);
        // The rank that was worst is the likeliest to rule the order out.
        for rank in (leader.worst_rank..self.graphs().len()).chain(0..leader.worst_rank) {
            let view = (self.twins[rank], sorted.order.edges[rank].clone());
            let excess = match known.get(&view) {
                Some(&excess) => excess,
                None => self.plan(rank, &view.1, TRIAL_EFFORT)?.excess_bytes,
            };
            known.insert(view, excess);
            if excess > leader.excess_bytes {
                return Ok(leader);
            }
            if excess > excess_bytes {
                (excess_bytes, worst_rank) = (excess, rank);
            }
        }
        Ok(Leader { sorted, excess_bytes, worst_rank })
    }
}
