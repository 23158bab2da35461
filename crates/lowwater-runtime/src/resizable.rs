//! A model whose open dimensions change between runs.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::Arc;

use lowwater_onnx::{Dims, Model, ModelFile, Node, OnnxError, Reading, Tensor};

use crate::onnxruntime::OnnxRuntime;
use crate::program::Program;
use crate::session::Planned;
use crate::{RuntimeError, Session, Settings};

/// About the most that the plans of earlier sizes may hold together.
const KEPT_BYTES: usize = 32 << 20;
/// Generous guesses at what a plan holds for an operator, and for one with memory of its own.
const OPERATOR_BYTES: usize = 1 << 10;
const FOREIGN_OPERATOR_BYTES: usize = 1 << 18;

/// What a plan is made for.
#[derive(Clone, Default, PartialEq)]
struct Key {
    dims: Dims,
    overridden: BTreeSet<String>,
    fixed: BTreeMap<String, Tensor>,
}

/// One session for any input sizes. All its plans share the weights, the arena and the threads.
pub struct Resizable {
    file: Arc<ModelFile>,
    /// What the next plan is for, but for its sizes.
    next: Key,
    deciding: BTreeSet<String>,
    current: Option<(Key, Session)>,
    /// With the bytes of each, and the most recently used last.
    kept: VecDeque<(Key, Planned, usize)>,
}

impl Resizable {
    /// Plans nothing yet.
    pub fn new(file: Arc<ModelFile>) -> Self {
        Self {
            file,
            next: Key::default(),
            deciding: BTreeSet::new(),
            current: None,
            kept: VecDeque::new(),
        }
    }

    /// From the next `resize` on, these overridable initializers are inputs, and no others.
    pub fn override_initializers(&mut self, names: BTreeSet<String>) {
        self.next.overridden = names;
    }

    /// The inputs whose elements have been found to decide a shape. If a failed `resize` adds to
    /// them, it is worth fixing them and trying again.
    pub fn deciding_inputs(&self) -> &BTreeSet<String> {
        &self.deciding
    }

    /// From the next `resize` on, these inputs are constants of the plan, and are not to be set.
    pub fn fix_inputs(&mut self, values: BTreeMap<String, Tensor>) {
        self.next.fixed = values;
    }

    /// The session, at the sizes that it last had.
    pub fn current(&self) -> Option<&Session> {
        self.current.as_ref().map(|(_, session)| session)
    }

    /// Whether these sizes need no planning.
    pub fn knows(&self, dims: &Dims) -> bool {
        let key = Key { dims: dims.clone(), ..self.next.clone() };
        let current = self.current.iter().map(|current| &current.0);
        current.chain(self.kept.iter().map(|kept| &kept.0)).any(|known| *known == key)
    }

    /// The session at the given sizes. `settings` apply if those must be planned.
    pub fn resize(
        &mut self,
        dims: Dims,
        settings: &Settings,
    ) -> Result<&mut Session, RuntimeError> {
        let key = Key { dims, ..self.next.clone() };
        if self.current.is_none() {
            let session =
                Session::new(read(&self.file, &key, settings, &mut self.deciding)?, settings)?;
            self.current = Some((key.clone(), session));
        }
        let (current, session) = self.current.as_mut().expect("it was just made");
        if *current == key {
            return Ok(session);
        }
        let found = self.kept.iter().position(|kept| kept.0 == key);
        let planned = match found.and_then(|index| self.kept.remove(index)) {
            Some((_, planned, _)) => planned,
            None => {
                session.plan(read(&self.file, &key, settings, &mut self.deciding)?, settings)?
            }
        };
        let old = session.switch_to(planned)?;
        let fixed_bytes: usize = current.fixed.values().map(|value| value.data.byte_count()).sum();
        let bytes = own_bytes(&old.program, session.program()) + fixed_bytes;
        self.kept.push_back((std::mem::replace(current, key), old, bytes));
        while self.kept.iter().map(|kept| kept.2).sum::<usize>() > KEPT_BYTES {
            self.kept.pop_front();
        }
        Ok(session)
    }
}

fn read(
    file: &Arc<ModelFile>,
    key: &Key,
    settings: &Settings,
    deciding: &mut BTreeSet<String>,
) -> Result<Model, OnnxError> {
    let fallback = OnnxRuntime::new(settings.onnxruntime.clone(), settings.thread_count());
    let infer =
        |model: &Model, node: &Node, used: &[bool]| fallback.output_types(model, node, used);
    let Key { dims, overridden, fixed } = key.clone();
    let reading = Reading { overridden, fixed, inference: Some(&infer), ..Reading::default() };
    let model = file.model_with(&dims, &reading);
    deciding.extend(reading.deciding.take());
    model
}

/// About what dropping `program` would free, while `other` stays.
fn own_bytes(program: &Program, other: &Program) -> usize {
    let shared: HashSet<_> = other.constants.iter().map(Arc::as_ptr).collect();
    let constants = program.constants.iter().filter(|c| !shared.contains(&Arc::as_ptr(c)));
    let operators = program.operators.iter().map(|operator| match &operator.kernel.own_bytes {
        Some(meter) => FOREIGN_OPERATOR_BYTES + meter().unwrap_or(0) as usize,
        None => OPERATOR_BYTES,
    });
    OPERATOR_BYTES + constants.map(|constant| constant.len()).chain(operators).sum::<usize>()
}
