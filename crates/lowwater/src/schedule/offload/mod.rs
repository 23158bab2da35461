//! The search for a graph that has a far place. `docs/search.md` has the method.

mod bound;
mod boundaries;
mod draft;
mod gaps;
mod levels;
mod reloading;

use super::Stop;
use super::search::{Found, Search};
use crate::check::replay;
use crate::graph::{FarSpec, Graph, OpId, TensorId};
use boundaries::Ascent;
use draft::Draft;
pub use draft::transfers_for;
use reloading::Reloading;

/// A graph of up to this many operators is searched more widely, which costs it next to nothing.
const SMALL_OPS: usize = 24;
/// How often the budget is halved, towards the least that adds no more than a forward.
const BISECTIONS: usize = 5;
/// The share of the effort for annealing beside reloads, whose chains are short.
const POLISH_EFFORT: f64 = 0.4;
/// Annealing seldom lowers a greedy plan's cost by more than this factor.
const NEAR: f64 = 1.5;

/// Chooses among keeping, repeating and offloading, with `plain` to search for repeats.
pub(super) struct Offloading<'a> {
    pub graph: &'a Graph,
    pub far: FarSpec,
    pub plain: &'a Search<'a>,
}

impl Offloading<'_> {
    /// The quickest plan found within `budget`, or else the one with the least peak.
    pub fn fit(&self, budget: u64, known: Option<&[OpId]>) -> Found {
        let best = (budget >= self.peak_bound().0).then(|| self.quickest(budget, known, true));
        match best.filter(|best| best.proof.peak_bytes <= budget) {
            Some(best) => self.found(best, budget),
            // This is the very search that names the least budget, so that budget always works.
            None => self.at_least(self.lowest(known), budget),
        }
    }

    /// The least peak found, and then the least time at that peak.
    pub fn least_peak(&self, known: Option<&[OpId]>) -> Found {
        self.at_least(self.lowest(known), 0)
    }

    /// The least peak found that adds no more than one forward's cost and FLOPs.
    pub fn within_forward(&self, known: Option<&[OpId]>) -> Found {
        let mut best = self.draft(self.plain.within_forward(known).schedule, u64::MAX);
        let mut low = self.draft(self.plain.unrepeated().schedule, 0).proof.peak_bytes;
        let mut budget = low;
        for _ in 0..=BISECTIONS {
            if budget >= best.proof.peak_bytes {
                break;
            }
            let draft = self.quickest(budget, None, false);
            if draft.proof.peak_bytes <= budget && self.is_within_forward(&draft) {
                best = draft;
            } else {
                low = budget + 1;
            }
            budget = low.midpoint(best.proof.peak_bytes);
        }
        self.found(best, 0)
    }

    /// Gives a valid schedule its transfers, with no search.
    pub fn appraise(&self, schedule: &[OpId], budget: u64, stop: Stop) -> Found {
        Found { stop, ..self.found(self.draft(schedule.to_vec(), budget), budget) }
    }

    fn is_within_forward(&self, draft: &Draft) -> bool {
        self.plain.is_within_forward(&draft.schedule)
            && draft.proof.added_cost * self.total_cost() <= self.plain.forward_cost() as f64
    }

    fn draft(&self, schedule: Vec<OpId>, budget: u64) -> Draft {
        Draft::new(self.graph, schedule, budget).expect("a valid schedule gets valid transfers")
    }

    fn total_cost(&self) -> f64 {
        self.graph.ops().iter().map(|op| op.cost as f64).sum::<f64>().max(1.0)
    }

    fn at_least(&self, lowest: Draft, budget: u64) -> Found {
        let budget = budget.max(lowest.proof.peak_bytes);
        let quicker = self.quickest(budget, Some(&lowest.schedule), true);
        self.found(lowest.or_better([quicker], budget), budget)
    }

    /// With all that is idle far, repeats can only help with what does not fit there or stays near.
    fn lowest(&self, known: Option<&[OpId]>) -> Draft {
        let bare = self.draft(self.plain.unrepeated().schedule, 0);
        let (tensors, ops) = (self.graph.tensors(), self.graph.ops());
        let bytes = |test: &dyn Fn(&crate::graph::Tensor) -> bool| -> u64 {
            tensors.iter().filter(|tensor| test(tensor)).map(|tensor| tensor.bytes).sum()
        };
        let near = bytes(&|it| !it.may_leave && it.writer.is_some_and(|op| ops[op].repeatable));
        let has_room = self.far.capacity.is_none_or(|room| room >= bytes(&|it| it.may_leave));
        let (peak, is_small) = (bare.proof.peak_bytes, self.is_small());
        if peak <= self.peak_bound().0 || has_room && near <= peak / 100 && !is_small {
            return bare;
        }
        let all = Vec::from_iter(tensors.indices().filter(|&it| tensors[it].may_leave));
        let sent = if has_room { &all } else { &bare.sent };
        let beside = self.beside_reloads(sent, 0, |search| search.least_peak(None));
        let alone = (!has_room || is_small).then(|| self.plain.least_peak(known).schedule);
        bare.or_better(beside, 0).or_better(alone.map(|schedule| self.draft(schedule, 0)), 0)
    }

    /// What `search` finds when the tensors in `sent` are reloaded in place of being repeated.
    fn beside_reloads(
        &self,
        sent: &[TensorId],
        budget: u64,
        search: impl FnOnce(&Search) -> Found,
    ) -> Option<Draft> {
        let reloading = Reloading::new(self.graph, &self.far, sent)?;
        let found = search(&self.plain.like(&reloading.graph, POLISH_EFFORT));
        Some(self.draft(reloading.original(&found.schedule), budget))
    }

    fn quickest(&self, budget: u64, known: Option<&[OpId]>, polishes: bool) -> Draft {
        let unrepeated = self.plain.unrepeated();
        let mut best = self.draft(unrepeated.schedule.clone(), budget);
        if best.rank(budget) <= (budget, 0.0) {
            return best;
        }
        let (is_crowded, mut tried) =
            (best.is_crowded(budget), vec![Vec::new(), best.sent.clone()]);
        let mut try_sending = |best: Draft, sent: Vec<TensorId>| {
            let is_new = !tried.contains(&sent);
            let found = is_new.then(|| self.beside_reloads(&sent, budget, |it| it.greedy(budget)));
            tried.push(sent);
            best.or_better(found.flatten(), budget)
        };

        // A plan for a budget that counts the far place as near shows what is worth sending there.
        let wider = self.wider_budgets(budget, unrepeated.peak_bytes, is_crowded);
        let schedules = wider.into_iter().map(|wider| self.plain.greedy(wider).schedule);
        for schedule in schedules.chain(known.map(Vec::from)) {
            let draft = self.draft(schedule, budget);
            let sent = draft.sent.clone();
            best = try_sending(best.or_better([draft], budget), sent);
        }
        let alone = self.draft(self.plain.greedy(budget).schedule, budget);
        let alone_rank = alone.rank(budget);
        // Segments repeat most of a forward, and help only where that is a gain.
        let is_cheap =
            alone_rank <= (budget, self.plain.forward_cost() as f64 / self.total_cost() / 2.0);
        best = best.or_better([alone], budget);
        if is_crowded && !(is_cheap && best.sent.is_empty()) {
            best =
                self.boundaries(&unrepeated.schedule, budget).into_iter().fold(best, try_sending);
        }

        // Repeats that fill the budget leave a transfer no room to run beside them.
        let largest = best.sent.iter().map(|&sent| self.graph.tensors()[sent].bytes).max();
        if let Some(largest) = largest.filter(|_| best.proof.repeats > 0 && best.is_crowded(budget))
        {
            let tighter = budget.saturating_sub(largest);
            let eased = self.beside_reloads(&best.sent, budget, |search| search.greedy(tighter));
            best = best.or_better(eased, budget);
        }
        if polishes { self.polish(best, budget, alone_rank.1) } else { best }
    }

    /// Those of segments that just fit, of smaller ones, and of the least that the link hides.
    fn boundaries(&self, unrepeated: &[OpId], budget: u64) -> Vec<Vec<TensorId>> {
        let peak_step = replay(self.graph, unrepeated).ok().and_then(|proof| proof.peak_step);
        let ascent = Ascent::new(self.graph, unrepeated, peak_step.unwrap_or(0));
        let room = budget.saturating_sub(self.draft(unrepeated.to_vec(), 0).proof.peak_bytes);
        let is_hidden = |sent: &Vec<TensorId>| {
            sent.iter().map(|&it| self.graph.tensors()[it].bytes).sum::<u64>()
                <= self.hidden_bytes()
        };
        let growing = std::iter::successors(Some(room.max(budget / 16)), |&most| {
            most.checked_add(most / 2 + 1).filter(|&most| most / 256 <= budget)
        });
        let hidden = growing.map(|most| ascent.boundaries(most)).find(is_hidden);
        [room, room / 2].map(|most| ascent.boundaries(most)).into_iter().chain(hidden).collect()
    }

    /// What the link can carry while a forward runs, and the far place can hold.
    fn hidden_bytes(&self) -> u64 {
        let time = self.plain.forward_cost() * i128::from(FarSpec::MIB);
        let bytes = u64::try_from(time / i128::from(self.far.link_cost_per_mib.max(1)));
        bytes.unwrap_or(u64::MAX).min(self.far.capacity.unwrap_or(u64::MAX))
    }

    /// Anneals the repeats beside the reloads of `best`, and alone if a greedy plan that adds
    /// `alone_cost` came near.
    fn polish(&self, best: Draft, budget: u64, alone_cost: f64) -> Draft {
        let fits = best.proof.peak_bytes <= budget;
        let beside = (fits && best.proof.repeats > 0 && !best.sent.is_empty())
            .then(|| self.beside_reloads(&best.sent, budget, |it| it.polished(budget)));
        let is_near = !fits || alone_cost < NEAR * best.proof.added_cost || self.is_small();
        let may_win = is_near && self.plain.peak_bound().0 <= budget;
        let alone = may_win.then(|| self.draft(self.plain.polished(budget).schedule, budget));
        best.or_better(beside.flatten(), budget).or_better(alone, budget)
    }

    fn is_small(&self) -> bool {
        self.graph.ops().len() <= SMALL_OPS
    }

    fn wider_budgets(&self, budget: u64, plain_peak: u64, is_crowded: bool) -> Vec<u64> {
        // What is left once all is repeated that costs less than to move, hidden or not.
        let FarSpec { link_cost_per_mib, drag_per_mib, .. } = self.far;
        let mut budgets = vec![self.plain.peak_at_price(2 * drag_per_mib)];
        if is_crowded {
            budgets.push(self.plain.peak_at_price(2 * (drag_per_mib + link_cost_per_mib)));
            budgets.push(budget.saturating_add(self.hidden_bytes()));
        }
        if self.is_small() {
            let excess = plain_peak.saturating_sub(budget);
            budgets.extend((1..8).map(|eighths| budget + excess / 8 * eighths));
        }
        budgets.retain(|&wider| budget < wider && wider < plain_peak);
        budgets.sort_unstable();
        budgets.dedup();
        budgets
    }

    fn found(&self, best: Draft, budget: u64) -> Found {
        let Draft { schedule, transfers, proof, .. } = best;
        let cost = (proof.added_cost * self.total_cost()).round() as i128;
        let cost_bound = if cost > 0 { self.cost_bound(budget.max(proof.peak_bytes)) } else { 0 };
        let is_low_enough = proof.peak_bytes <= budget.max(self.peak_bound().0);
        let stop = self.plain.stop(cost, cost_bound, is_low_enough);
        Found { schedule, transfers, peak_bytes: proof.peak_bytes, cost_bound, stop }
    }
}
