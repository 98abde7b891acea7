//! Lambda and SQS: real binaries behind the Runtime API, fed from queues by event source mappings.

mod environment;
mod function;
mod mapping;
mod queue;
mod share;

pub use function::{Function, Usage};
pub use mapping::map;
pub use queue::Queue;
pub use share::CoreShare;
