//! What every form of `offramp roll` works from.

use offramp_core::roll::Roll;

use super::{args::Args, names::NamedPool};
use crate::{connection::Session, terminal::Terminal};

#[derive(Clone, Copy)]
pub struct RollCommand<'a> {
    pub session: &'a Session,
    pub args: &'a Args,
    pub pools: &'a [NamedPool],
    pub to: Option<&'a NamedPool>,
    /// Every Roll, the oldest first.
    pub all: &'a [Roll],
    pub terminal: &'a Terminal,
}
