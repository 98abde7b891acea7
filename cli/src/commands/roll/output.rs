//! Rolls as the command prints them.

use anyhow::Result;
use offramp_core::{Timestamp, roll::Roll};
use serde_json::json;

use super::args::Args;
use crate::{
    exit::Exit,
    terminal::{Page, Terminal},
    views::roll::RollView,
};

pub fn has_ended(roll: &Roll) -> bool {
    roll.is_finished() && !roll.is_to_resume()
}

pub fn report(args: &Args, rolls: &[Roll], news: &str, terminal: &Terminal) -> Result<Exit> {
    args.consent.report(terminal, &as_json(rolls), |page| {
        draw_all(page, rolls);
        page.gap().text(news);
    })?;
    Ok(Exit::Fine)
}

/// Returns the sentence that says how to follow these Rolls.
pub fn how_to_follow(rolls: &[Roll]) -> String {
    let pools = Vec::from_iter(rolls.iter().map(|roll| roll.spec.pool().argument()));
    format!("Follow it with `offramp roll {}` or `offramp status`.", pools.join(" "))
}

pub fn as_json(rolls: &[Roll]) -> serde_json::Value {
    json!({"rolls": rolls.iter().map(RollView::from).collect::<Vec<_>>()})
}

pub fn draw_all(page: &mut Page, rolls: &[Roll]) {
    rolls.iter().for_each(|roll| RollView::from(roll).draw(page.gap(), Timestamp::now()));
}
