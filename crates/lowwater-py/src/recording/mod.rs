//! The recorded route: joins a [`lowwater_record::Ledger`] to torch's calls, storages and hooks.
//!
//! A step's state is behind one lock, which is never held while a kernel runs: the allocator takes
//! it then, to make room.

mod account;
mod allocator;
mod arguments;
mod boxed;
mod calling;
mod courses;
mod fields;
mod operands;
mod operators;
mod overwriting;
mod pooling;
mod recorder;
mod repeating;
mod saving;
mod shortcut;
mod sources;
mod state;
mod storages;
mod tensors;
mod torch;
mod transfers;
mod vtable;

pub use account::{Account, count, uncount, uncounted};
pub use allocator::count_allocations;
pub use courses::{Course, Guide, Lowered, Needs};
pub use operators::Sightings;
pub use pooling::{pooled, pooled_bytes, release_pool};
pub use recorder::Recorder;
pub use saving::{Saved, unpack};
pub use shortcut::shorten_dispatch;
pub use torch::{call_untraced, connect_torch};
