//! `offramp doctor`. Each part reads first and then judges what it read, without further calls.

mod admission;
mod checks;
mod eks;
mod functions;
mod groups;
mod images;
mod launches;
mod routes;

use anyhow::Result;
use offramp_aws::preflight::{Check, CheckStatus};
use offramp_core::text;
use serde_json::json;

use crate::{
    connection::{SiteArgs, installation::Installation},
    exit::Exit,
    terminal::{Line, Page, Terminal, Tone},
};
use checks::unread;
pub use routes::check_routes;

pub async fn run(args: SiteArgs, terminal: &Terminal) -> Result<Exit> {
    let site = &args.open().await?;
    let cluster = site.describe().await?;
    let checks = match Installation::find(site).await {
        Ok(Some(found)) => {
            let (functions, admission, routes, groups, launches, images) = futures::join!(
                functions::check(site, &found),
                admission::check(site),
                check_routes(site, &found),
                groups::check(site, &found),
                launches::check(site),
                images::check(site)
            );
            [
                eks::judge(&cluster, Some(&found)),
                functions,
                vec![admission],
                routes,
                groups,
                vec![launches],
                images,
            ]
            .concat()
        }
        Ok(None) => [eks::judge(&cluster, None), vec![groups::check_undeployed(site).await]].concat(),
        Err(error) => [eks::judge(&cluster, None), vec![unread("functions", &error)]].concat(),
    };
    let is_fine = checks.iter().all(|check| check.status != CheckStatus::Failed);
    let result =
        json!({"cluster": site.name, "region": site.account.region(), "ok": is_fine, "checks": checks});
    terminal.show(&result, |page| {
        draw(page.heading(format!("{} in {}", site.name, site.account.region())), &checks)
    })?;
    Ok(if is_fine { Exit::Fine } else { Exit::Finding })
}

fn draw(page: &mut Page, checks: &[Check]) {
    const NAME_WIDTH: usize = 17;
    page.gap();
    for check in checks {
        let (tone, word) = match check.status {
            CheckStatus::Passed => (Tone::Good, "ok    "),
            CheckStatus::Warning => (Tone::Warning, "warn  "),
            CheckStatus::Failed => (Tone::Bad, "FAIL  "),
        };
        let label = Line::toned(tone, word).and(Tone::Plain, format!("{:<NAME_WIDTH$}", check.name));
        let indent = label.width();
        page.hang(label, &check.detail);
        if let Some(fix) = &check.fix {
            draw_fix(page, Line::default().padded(indent).and(Tone::Strong, "fix: "), fix);
        }
    }
    let count =
        |status, noun| text::count(checks.iter().filter(|check| check.status == status).count(), noun);
    page.gap().text(format!(
        "{}, {}.",
        count(CheckStatus::Failed, "fault"),
        count(CheckStatus::Warning, "warning")
    ));
}

/// Draws a fix. A command that would wrap gets a line of its own, so that it can be copied.
fn draw_fix(page: &mut Page, mut label: Line, fix: &str) {
    let indent = label.width();
    if indent + fix.len() <= page.width() {
        page.hang(label, fix);
        return;
    }
    for (index, part) in fix.split('`').enumerate().filter(|(_, part)| !part.is_empty()) {
        let label = std::mem::take(&mut label).padded(indent);
        match index % 2 {
            0 => page.hang(label, part.trim_start_matches([',', ';', ':', ' '])),
            _ => page.line(label.and(Tone::Accent, part)),
        };
    }
}
