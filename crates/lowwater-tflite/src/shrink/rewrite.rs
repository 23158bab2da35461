//! Orders and places one model, writes it, and measures what was written.

use lowwater::Limits;

use crate::device::Build;
use crate::interpreter::{Arena, Arenas, Head};
use crate::model::Model;
use crate::planning::{self, Layout};
use crate::{Device, TfliteError, write};

/// A file that has passed its check, and what it needs.
#[derive(Clone)]
pub(super) struct Rewrite {
    pub file: Vec<u8>,
    pub arenas: Arenas,
    /// The largest among the budgeted builds'.
    pub arena: Arena,
}

impl Rewrite {
    pub fn unchanged(model: &Model, device: Device) -> Result<Self, TfliteError> {
        let arenas = Arenas::of(model, &device.possible(), device.word_size)?;
        let (_, arena) = arenas.largest(&device.budgeted());
        Ok(Self { file: model.file.to_vec(), arenas, arena })
    }

    /// Writes the file, and then reads it back to check and measure what it really says.
    pub fn new(
        model: &Model,
        orders: &[Vec<usize>],
        offsets: &[Option<u64>],
        device: Device,
    ) -> Result<Self, TfliteError> {
        let file = write::with_plan(model, orders, offsets)?;
        let written = Model::read(&file)?;
        let shift = file.len() - model.file.len();
        for ((new, old), order) in written.subgraphs.iter().zip(&model.subgraphs).zip(orders) {
            let expected = order.iter().map(|&index| old.operators[index].table.position + shift);
            if !new.operators.iter().map(|operator| operator.table.position).eq(expected) {
                return Err(TfliteError::Unsupported("subgraphs share a list of operators".into()));
            }
        }
        if let Some(fault) = Head::of(&written, Build::Reference)?.fault(device.kernels) {
            return Err(TfliteError::Refused(fault));
        }
        Self::unchanged(&written, device)
    }

    /// Lower is better. The first build is the most widely used.
    pub fn rank(&self) -> [u64; 3] {
        [self.arena.bytes, self.arena.used_bytes(), self.arenas.0[0].1.used_bytes()]
    }

    fn never_exceeds(&self, other: &Self) -> bool {
        let mut pairs = self.arenas.0.iter().zip(&other.arenas.0);
        pairs.all(|((_, own), (_, others))| own.used_bytes() <= others.used_bytes())
    }
}

/// The best rewrite that takes no more than `baseline` under any build, if one takes less, and the
/// layout for the budgeted builds. Without a baseline, that is the model with no plan.
pub(super) fn best_untiled(
    model: &Model,
    baseline: Option<&Rewrite>,
    device: Device,
    limits: Limits,
) -> Result<(Option<Rewrite>, Layout), TfliteError> {
    let plan = |builds: &[Build]| planning::layout(model, device.kernels, builds, limits);
    let rewrite = |orders: &[_], offsets: &[_]| Rewrite::new(model, orders, offsets, device);
    let layout = plan(&device.budgeted())?;
    // The interpreter sometimes beats our offsets, as when subgraphs interleave, so it gets a turn.
    let old_orders: Vec<_> = layout.orders.iter().map(|order| (0..order.len()).collect()).collect();
    let no_offsets = vec![None; layout.offsets.len()];
    let unplanned = rewrite(&old_orders, &no_offsets)?;
    let ceiling = baseline.unwrap_or(&unplanned);
    let mut found = vec![rewrite(&layout.orders, &layout.offsets)?];
    if layout.orders != old_orders {
        found.push(rewrite(&layout.orders, &no_offsets)?);
    }
    // Gaps for one library's scratch buffers may cost another, and the lack of them its own.
    let gaps =
        |builds: &[Build]| Vec::from_iter(model.calls().map(|call| call.scratch_bytes(builds)));
    let (possible, mut tried) = (device.possible(), vec![gaps(&device.budgeted())]);
    for builds in [&possible[..1], &possible] {
        if !found[0].never_exceeds(ceiling) && !tried.contains(&gaps(builds)) {
            let other = plan(builds)?;
            found.push(rewrite(&other.orders, &other.offsets)?);
            tried.push(gaps(builds));
        }
    }
    found.push(unplanned.clone());
    found.retain(|it| {
        it.never_exceeds(ceiling) && baseline.is_none_or(|given| it.rank() < given.rank())
    });
    Ok((found.into_iter().min_by_key(Rewrite::rank), layout))
}
