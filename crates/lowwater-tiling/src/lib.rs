//! Chooses regions of a network to compute tile by tile, so that their wide tensors never exist
//! whole. It knows no framework, and no operator by name. `docs/tiling.md` has the method.
//!
//! A front end describes its model as a [`Network`], and prices instructions as a [`Target`].
//! [`search`] returns the tilings that trade memory against work, and [`Script::new`] spells out one
//! [`Region`] as instructions, which [`Script::check`] proves and the front end turns into its
//! operators. A runtime that can loop over tiles takes [`search_loops`] and [`Script::tile`].
//!
//! ```
//! use lowwater_tiling::{Cost, Instruction, Network, Op, Part, Rule, Script, Target, Tensor, search};
//!
//! struct ByElement;
//! impl Target for ByElement {
//!     fn cost(&mut self, instruction: &Instruction, parts: &[Part]) -> Option<Cost> {
//!         let work = parts[instruction.write].block.elements();
//!         Some(Cost { work, lasting_bytes: 100, ..Cost::default() })
//!     }
//! }
//!
//! // Two 1 × 1 convolutions, with 64 channels between them.
//! let image = |channels| Tensor::new([1, 32, 32, channels], 1);
//! let by_pixel = Rule::new(vec![[Some(0), Some(1), Some(2), None]], [true, true, true, false]);
//! let layer = |x| Op { reads: vec![x], writes: vec![x + 1], rule: Some(by_pixel.clone()), ..Op::default() };
//! let network = Network {
//!     tensors: vec![image(4), image(64), image(4)],
//!     ops: vec![layer(0), layer(1)],
//!     outputs: vec![2],
//!     ..Network::default()
//! };
//!
//! let tilings = search(&network, &mut ByElement, 1.0);
//! let (untiled, smallest) = (&tilings[0], tilings.last().unwrap());
//! assert_eq!(untiled.bytes(), 32 * 32 * (64 + 4));
//! assert!(smallest.bytes() < untiled.bytes() / 3);
//! let script = Script::new(&network, &smallest.regions[0]).unwrap();
//! assert_eq!(script.check(&network, 0..2), Ok(()));
//! ```

mod block;
mod check;
mod demand;
mod estimate;
mod network;
mod region;
mod rule;
mod script;
mod search;

pub use block::{Block, RANK, Shape, Span};
pub use check::Fault;
pub use estimate::{Cost, Target};
pub use network::{Network, Op, Tensor};
pub use region::{Edges, Halo, Region};
pub use rule::{Axes, IN_STEP, Padding, Rule, Window};
pub use script::{Action, Instruction, Part, Script};
pub use search::{Tiling, search, search_loops};
