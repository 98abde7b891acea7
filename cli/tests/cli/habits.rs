use super::*;

#[test]
fn it_tells_its_version_and_completes_its_commands() {
    assert_eq!(offramp("--version").stdout, format!("offramp {}\n", env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish"] {
        assert!(offramp(&format!("completions {shell}")).stdout.contains("migrate-nth"), "{shell}");
    }
}

#[test]
fn misuse_exits_with_2_and_names_the_cause_and_the_fix() {
    assert_eq!([offramp("").status, offramp("-o xml completions bash").status], [2, 2]);
    let refused = run(&mut command("migrate-nth -"), b"{\n  \"workers\": 1,\n}");
    let stderr = "error: standard input:3:1: not valid JSON: trailing comma\n  \
                  fix: correct the file at that place, or write it anew\n";
    assert_eq!(refused, Run { status: 2, stdout: String::new(), stderr: stderr.into() });
}

#[test]
fn piped_input_over_the_limit_is_refused() {
    let refused = run(&mut command("migrate-nth -"), &vec![b' '; 9 << 20]);
    assert!(refused.stderr.starts_with("error: standard input is larger than the limit of 8 MiB"));
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let ended = run(command("migrate-nth nth-values.yaml").stdout(writer), b"");
    assert_eq!((ended.status, ended.stderr.as_str()), (0, ""));
}

#[test]
fn colour_stays_out_of_pipes_and_yields_to_no_color() {
    let is_coloured = |variables: &[&str]| {
        let mut command = command("migrate-nth nth-values.yaml");
        run(command.envs(variables.iter().map(|name| (name, "1"))), b"").stdout.contains('\u{1b}')
    };
    assert!(!is_coloured(&[]));
    assert!(is_coloured(&["CLICOLOR_FORCE"]));
    assert!(!is_coloured(&["CLICOLOR_FORCE", "NO_COLOR"]));
}
