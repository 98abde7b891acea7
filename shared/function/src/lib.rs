//! What the three functions share: settings, logs, metrics, batches and notifications.

mod batch;
mod context;
mod intake;
mod logs;
mod metrics;
mod notify;
mod runtime;
mod settings;
mod sweeper;
mod worker;

use std::process::ExitCode;

pub fn intake() -> ExitCode {
    runtime::serve::<intake::Intake>()
}

pub fn worker() -> ExitCode {
    runtime::serve::<worker::Worker>()
}

pub fn sweeper() -> ExitCode {
    runtime::serve::<sweeper::Sweeper>()
}
