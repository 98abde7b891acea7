//! Runs the built command as a user would.

mod check;
mod gaps;
mod habits;
mod layers;
mod migrate_nth;
mod replay;
mod snapshots;
mod verdicts;

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli");

#[derive(Debug, PartialEq, Eq)]
struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

/// The command in the folder of test inputs, with nothing of the caller's environment.
fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_offramp"));
    command.args(line.split_whitespace()).current_dir(Path::new(HERE).join("inputs")).env_clear();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn offramp(line: &str) -> Run {
    run(&mut command(line), b"")
}

#[cfg(test)]
fn run(command: &mut Command, input: &[u8]) -> Run {
    let mut child = command.spawn().unwrap();
    // The command may refuse its input before the end.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[cfg(test)]
impl Run {
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Compares the whole output with a file in `expected/`, which `UPDATE_GENERATED=1` rewrites.
    fn assert_prints(&self, file: &str) {
        let path = Path::new(HERE).join("expected").join(file);
        if std::env::var_os("UPDATE_GENERATED").is_some() {
            fs::write(&path, &self.stdout).unwrap();
        }
        assert_eq!(self.stderr, "");
        let same = self.stdout == fs::read_to_string(path).unwrap();
        assert!(same, "{file} differs; if this is right, run with UPDATE_GENERATED=1:\n{}", self.stdout);
    }
}
