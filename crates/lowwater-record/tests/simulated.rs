//! Drives a ledger through random steps, beside a model of memory that knows nothing of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lowwater::graph::FarSpec;
use lowwater::schedule::transfers_for;
use lowwater::{Goal, Limits, Options, check};
use lowwater_record::{Call, Keeper, Ledger, Lowered, Made, Others, ValueId, Work};

/// One call of a program. Operands are positions among the calls.
struct Instruction {
    reads: Vec<usize>,
    bytes: u64,
    is_in_place: bool,
    is_saved: bool,
    is_repeatable: bool,
}

fn program(rng: &mut fastrand::Rng) -> Vec<Instruction> {
    let mut program: Vec<Instruction> = Vec::new();
    for position in 0..rng.usize(10..60) {
        let is_in_place = program.last().is_some_and(|last| !last.is_saved) && rng.u8(..5) == 0;
        let mut reads = Vec::from_iter(position.checked_sub(1));
        let skip = position.checked_sub(rng.usize(2..6));
        reads.extend(skip.filter(|&skip| !program[skip + 1].is_in_place && rng.bool()));
        let bytes = if is_in_place { program[position - 1].bytes } else { rng.u64(1..=8) * 4096 };
        let is_after_root = is_in_place && !program[position - 1].is_repeatable;
        let is_repeatable = rng.u8(..16) > 0 && !is_after_root;
        program.push(Instruction {
            reads,
            bytes,
            is_in_place,
            is_saved: rng.bool(),
            is_repeatable,
        });
    }
    program
}

#[derive(Default)]
struct Machine {
    ledger: Ledger,
    limit: u64,
    /// The bytes of each value that is really there.
    memory: BTreeMap<ValueId, u64>,
    /// The values that are really in the far place.
    far: BTreeSet<ValueId>,
    reloads: usize,
    peak: u64,
    repeats: usize,
}

impl Machine {
    fn new(limit: u64, far: Option<FarSpec>) -> Self {
        let mut machine = Self { limit, ..Self::default() };
        machine.ledger.set_far(far);
        machine
    }

    fn collect(&mut self) {
        let chores = self.ledger.take_chores();
        for value in chores.sent.into_iter().filter(|&value| self.ledger.is_far(value)) {
            assert!(self.memory.contains_key(&value));
            self.far.insert(value);
        }
        for value in chores.freed.into_iter().filter(|&value| !self.ledger.is_resident(value)) {
            self.memory.remove(&value);
        }
        for value in chores.forgotten.into_iter().filter(|&value| !self.ledger.is_far(value)) {
            self.far.remove(&value);
        }
    }

    fn reload(&mut self, value: ValueId) {
        if self.ledger.is_far(value) && !self.ledger.is_resident(value) {
            self.allocate(self.ledger.bytes(value));
            assert!(self.far.contains(&value));
            self.memory.insert(value, self.ledger.bytes(value));
            self.ledger.supply(value);
            self.reloads += 1;
        }
    }

    fn allocate(&mut self, bytes: u64) {
        self.collect();
        while self.memory.values().sum::<u64>() + bytes > self.limit && self.ledger.evict() {
            self.collect();
        }
        self.peak = self.peak.max(self.memory.values().sum::<u64>() + bytes);
    }

    fn forward(&mut self, program: &[Instruction]) -> Vec<ValueId> {
        let mut named = BTreeSet::new();
        for (position, instruction) in program.iter().enumerate() {
            let Instruction { bytes, is_in_place, .. } = *instruction;
            let reads: Vec<_> = instruction.reads.iter().map(|&at| ValueId::new(at)).collect();
            assert!(reads.iter().all(|value| self.memory.contains_key(value)));
            let changes = Vec::from_iter(reads.first().copied().filter(|_| is_in_place));
            let kept = changes.first().copied().filter(|&old| {
                self.ledger.plan_keeps(old)
                    || self.ledger.is_irreplaceable(old) && self.ledger.has_readers(old)
            });
            self.allocate(if is_in_place && kept.is_none() { 0 } else { bytes });
            changes.iter().for_each(|old| _ = self.memory.remove(old));
            let work = Work { cost: 1 + bytes * (position as u64 % 3), ..Work::default() };
            let repeatable = instruction.is_repeatable;
            let (reads, changes) = (reads.into(), changes.into());
            let call = Call { reads, changes, work, repeatable, ..Call::default() };
            self.ledger.record(Made {
                call,
                operator: 1,
                bytes: vec![bytes].into(),
                others: Others::default(),
            });
            if let Some(old) = kept {
                self.memory.insert(old, bytes);
                self.ledger.supply(old);
                self.ledger.release(old);
            }
            self.memory.insert(ValueId::new(position), bytes);
            if instruction.is_saved {
                self.ledger.keep(ValueId::new(position), Keeper::Autograd);
            }
            named.insert(position);
            let is_read_later =
                |at: &usize| program[position + 1..].iter().any(|it| it.reads.contains(at));
            for done in named.extract_if(.., |at| !is_read_later(at)) {
                self.ledger.release(ValueId::new(done));
            }
        }
        (0..program.len()).filter(|&at| program[at].is_saved).map(ValueId::new).collect()
    }

    fn make(&mut self, targets: &[ValueId]) {
        let chain = self.ledger.chain(targets, self.limit, |_| true);
        self.ledger.chain_chosen();
        for id in chain {
            let call = self.ledger.call(id).clone();
            assert!(call.repeatable);
            call.reads.iter().for_each(|&value| self.reload(value));
            let destroyed = Vec::from_iter(
                call.changes.iter().copied().filter(|&old| self.ledger.may_destroy(old)),
            );
            let bytes = self.ledger.bytes(call.writes[0]);
            self.allocate(if destroyed.is_empty() { bytes } else { 0 });
            assert!(call.reads.iter().all(|value| self.memory.contains_key(value)));
            destroyed.iter().for_each(|old| _ = self.memory.remove(old));
            self.memory.insert(call.writes[0], bytes);
            self.ledger.repeated(id, &destroyed);
            self.repeats += 1;
        }
        targets.iter().for_each(|&value| self.reload(value));
    }

    fn step(mut self, program: &[Instruction]) -> Self {
        let saved = self.forward(program);
        self.ledger.end_forward();
        for value in saved.into_iter().rev() {
            self.ledger.begin_unpack(Some(value), 0);
            while let Some(targets) = self.ledger.next_targets() {
                self.make(&targets);
            }
            self.ledger.pin(value);
            self.make(&[value]);
            self.ledger.end_unpack(Some(value));
            self.ledger.unpin(value);
            self.collect();
            assert!(self.memory.contains_key(&value));
            self.ledger.release(value);
            self.ledger.let_go(value, Keeper::Autograd);
        }
        self.collect();
        assert!(self.memory.is_empty() && self.far.is_empty() && self.ledger.resident_bytes() == 0);
        self
    }
}

/// For every other seed, a far place whose link takes about as long as a call.
fn far_place(seed: u64, rng: &mut fastrand::Rng) -> Option<FarSpec> {
    let capacity = (rng.u8(..4) == 0).then(|| rng.u64(..200_000));
    let link_cost_per_mib = rng.u64(..2 * FarSpec::MIB);
    (seed % 2 == 1).then_some(FarSpec { capacity, link_cost_per_mib, ..FarSpec::default() })
}

#[test]
fn the_online_rule_keeps_any_limit_that_its_course_says_it_can() {
    let mut reloads = 0;
    for seed in 0..600 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (program, far) = (program(&mut rng), far_place(seed, &mut rng));
        let roomy = Machine::new(u64::MAX, far).step(&program);
        assert_eq!((roomy.repeats, roomy.reloads), (0, 0));
        let needs = roomy.ledger.course().needs();
        let limit = rng.u64(needs.online..=needs.online.max(needs.plain));
        let tight = Machine::new(limit, far).step(&program);
        assert!(tight.peak <= limit, "seed {seed}: {} in {limit}", tight.peak);
        assert_eq!(tight.ledger.course().identity(), roomy.ledger.course().identity());
        reloads += tight.reloads;
    }
    assert!(reloads > 100);
}

#[test]
fn a_step_that_follows_a_guide_holds_no_more_than_the_checker_says() {
    let (mut repeats, mut reloads) = (0, 0);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (program, far) = (program(&mut rng), far_place(seed, &mut rng));
        let course = Arc::new(Machine::new(u64::MAX, None).step(&program).ledger.course().clone());
        let lowered = Lowered::new(course, 0, far).unwrap();
        let limits = Limits { effort: 0.01, ..Limits::default() };
        let options = Options::new(Goal::LeastPeak).with_limits(limits);
        let found = lowwater::plan(lowered.graph(), &options).unwrap();
        let schedule = lowered.schedule(&lowered.guide(&found.schedule, &[]));
        let budget = found.plan.peak_bytes * rng.u64(2..5) / 2;
        let transfers = transfers_for(lowered.graph(), &schedule, budget);
        let proof = check::replay_with(lowered.graph(), &schedule, &transfers).unwrap();

        // With no limit, only the guide can keep the peak down.
        let mut machine = Machine::new(u64::MAX, far.map(|far| FarSpec { capacity: None, ..far }));
        machine.ledger.follow(vec![Arc::new(lowered.guide(&schedule, &transfers))], false);
        let machine = machine.step(&program);
        assert!(machine.peak <= proof.peak_bytes, "seed {seed}: {} for {proof:?}", machine.peak);
        assert!(machine.repeats <= proof.repeats, "seed {seed}");
        (repeats, reloads) = (repeats + machine.repeats, reloads + machine.reloads);
    }
    assert!(repeats > 100 && reloads > 100);
}
