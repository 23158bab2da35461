//! A checked schedule, in the form that a running step follows.

use std::sync::Arc;

use index_vec::IndexVec;

use crate::course::{CallId, Course, ValueId};

/// A call to make again, and the values that the plan is done with once it has run.
#[derive(Clone, Debug)]
pub(crate) struct Repeat {
    pub call: CallId,
    pub frees: Vec<ValueId>,
}

/// What the plan does around one event.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cue {
    /// They run before the event.
    pub repeats: Vec<Repeat>,
    /// The plan is done with these after it.
    pub frees: Vec<ValueId>,
}

/// What to repeat and what to drop at each moment of a course.
#[derive(Clone, Debug)]
pub struct Guide {
    pub(crate) course: Arc<Course>,
    pub(crate) cues: Vec<Cue>,
    /// For each value, the moment after its last unpacking.
    pub(crate) unpacked_until: IndexVec<ValueId, usize>,
}
