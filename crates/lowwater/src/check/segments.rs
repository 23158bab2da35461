//! Each segment is one unbroken run. Only the host's repeats, in its own pool, may fall within it.

use std::collections::{HashMap, HashSet};

use super::{CheckError, StepFault};
use crate::plan::RankPlan;

pub(super) fn verify(plan: &RankPlan) -> Result<(), CheckError> {
    if plan.segments.is_empty() {
        return Ok(());
    }
    let segments = plan.segments.iter().enumerate();
    let segment_of: HashMap<_, _> =
        segments.flat_map(|(index, s)| s.ops.iter().map(move |op| (op, index))).collect();
    let mut waiting: Vec<_> = plan.segments.iter().map(|segment| segment.ops.len()).collect();
    let (mut seen, mut open) = (HashSet::new(), None);
    for (step, op) in plan.schedule.iter().enumerate().filter(|&(_, op)| seen.insert(op)) {
        let own = segment_of.get(op).copied();
        if let Some(segment) = open.filter(|_| open != own) {
            let fault = StepFault::Interrupts { segment };
            return Err(CheckError::Step { step, op: op.clone(), fault });
        }
        if let Some(segment) = own {
            waiting[segment] -= 1;
            open = own.filter(|_| waiting[segment] > 0);
        }
    }
    Ok(())
}
