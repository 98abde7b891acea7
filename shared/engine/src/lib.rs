//! Passes and sweeps, over two traits: the [`Cluster`] and the [`Cloud`].

mod clock;
mod ports;

pub use clock::Clock;
pub use ports::*;
