//! A model whose open dimensions change between runs.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use lowwater_onnx::{Dims, ModelFile};

use crate::program::Program;
use crate::session::Planned;
use crate::{RuntimeError, Session, Settings};

/// About the most that the plans of earlier sizes may hold together.
const KEPT_BYTES: usize = 32 << 20;
/// Generous guesses at what a plan holds for an operator, and for one with memory of its own.
const OPERATOR_BYTES: usize = 1 << 10;
const FOREIGN_OPERATOR_BYTES: usize = 1 << 18;

/// One session for any input sizes. All its plans share the weights, the arena and the threads.
pub struct Resizable {
    file: Arc<ModelFile>,
    current: Option<(Dims, Session)>,
    /// With the bytes of each, and the most recently used last.
    kept: VecDeque<(Dims, Planned, usize)>,
}

impl Resizable {
    /// Plans nothing yet.
    pub fn new(file: Arc<ModelFile>) -> Self {
        Self { file, current: None, kept: VecDeque::new() }
    }

    /// The session, at the sizes that it last had.
    pub fn current(&self) -> Option<&Session> {
        self.current.as_ref().map(|(_, session)| session)
    }

    /// Whether these sizes need no planning.
    pub fn knows(&self, dims: &Dims) -> bool {
        let current = self.current.iter().map(|current| &current.0);
        current.chain(self.kept.iter().map(|kept| &kept.0)).any(|known| known == dims)
    }

    /// The session at the given sizes. `settings` apply if those must be planned.
    pub fn resize(
        &mut self,
        dims: Dims,
        settings: &Settings,
    ) -> Result<&mut Session, RuntimeError> {
        if self.current.is_none() {
            self.current = Some((dims.clone(), Session::new(self.file.model(&dims)?, settings)?));
        }
        let (current, session) = self.current.as_mut().expect("it was just made");
        if *current == dims {
            return Ok(session);
        }
        let found = self.kept.iter().position(|kept| kept.0 == dims);
        let planned = match found.and_then(|index| self.kept.remove(index)) {
            Some((_, planned, _)) => planned,
            None => session.plan(self.file.model(&dims)?, settings)?,
        };
        let old = session.switch_to(planned)?;
        let bytes = own_bytes(&old.program, session.program());
        self.kept.push_back((std::mem::replace(current, dims), old, bytes));
        while self.kept.iter().map(|kept| kept.2).sum::<usize>() > KEPT_BYTES {
            self.kept.pop_front();
        }
        Ok(session)
    }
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
