//! A checked schedule, in the form that a running step follows.

use std::sync::Arc;

use index_vec::IndexVec;

use crate::course::{CallId, Course, ValueId};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Deed {
    Repeat(CallId),
    /// Its offload is waited for.
    Offload(ValueId),
    /// Its reload starts. Whatever reads it first waits.
    Reload(ValueId),
}

impl Deed {
    pub fn reads<'a>(&'a self, course: &'a Course) -> &'a [ValueId] {
        match self {
            Self::Repeat(call) => &course.calls[*call].reads,
            Self::Offload(value) => std::slice::from_ref(value),
            Self::Reload(_) => &[],
        }
    }

    pub fn writes<'a>(&'a self, course: &'a Course) -> &'a [ValueId] {
        match self {
            Self::Repeat(call) => &course.calls[*call].writes,
            Self::Offload(_) => &[],
            Self::Reload(value) => std::slice::from_ref(value),
        }
    }
}

/// Something to do, and the values that the plan is then done with.
#[derive(Clone, Debug)]
pub(crate) struct Act {
    pub deed: Deed,
    pub frees: Vec<ValueId>,
}

/// What the plan does around one event.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cue {
    /// They come before the event.
    pub acts: Vec<Act>,
    /// The plan is done with these after it.
    pub frees: Vec<ValueId>,
}

/// What to repeat, move and drop at each moment of a course.
#[derive(Clone, Debug)]
pub struct Guide {
    pub(crate) course: Arc<Course>,
    pub(crate) cues: Vec<Cue>,
    /// For each value, the moment after its last unpacking.
    pub(crate) unpacked_until: IndexVec<ValueId, usize>,
    /// The same, for its last reload.
    pub(crate) reloaded_until: IndexVec<ValueId, usize>,
}
