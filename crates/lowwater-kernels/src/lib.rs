//! CPU kernels that write into the caller's slices. Running one never allocates, and its result
//! does not depend on the number of threads. Images have their channels last.
//!
//! They are a crate of their own so that development builds can optimise them fully.
//!
//! ```
//! let mut row = [0.0, 3.0_f32.ln()];
//! lowwater_kernels::rows::softmax(&mut row, false);
//! assert!((row[0] - 0.25).abs() < 1e-6 && (row[1] - 0.75).abs() < 1e-6);
//! ```

mod activation;
mod channelwise;
pub mod elementwise;
pub mod integer;
pub mod loops;
mod product;
pub mod quantise;
pub mod reduce;
pub mod resample;
pub mod rows;
mod spread;
mod walk;
mod window;
mod workers;

pub use activation::Activation;
pub use channelwise::{Channelwise, Combine};
pub use product::{Blocks, Factors, Narrow, Packing, Product, Short, Stored, WeightOrder};
pub use spread::Spread;
pub use walk::{Walk, broadcast_strides, dense_strides, gather};
pub use window::{Axis, Window};
pub use workers::Workers;
