//! Reads the PyTorch Flight Recorder dumps of a job, and works out who waits for whom.
//! `docs/collectives.md` has the rules.

mod call;
mod causes;
mod cycle;
mod dump;
mod job;
mod meetings;
mod messages;
mod naming;
mod numbering;
mod stall;

pub use causes::diagnose;
pub use job::Job;
