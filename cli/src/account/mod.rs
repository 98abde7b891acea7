//! Commands that need an AWS account.

use anyhow::Result;

use crate::{exit::Exit, terminal::Terminal};

#[derive(clap::Subcommand)]
pub enum Command {}

pub async fn run(command: Command, _terminal: &Terminal) -> Result<Exit> {
    match command {}
}
