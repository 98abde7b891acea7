use offramp_core::policy::Mode;
use serde_json::json;

use super::*;

fn documents(bytes: impl AsRef<[u8]>) -> Result<Vec<Value>, String> {
    Input::from_bytes("in", bytes).and_then(|input| input.documents()).map_err(|problem| problem.cause)
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    documents(bytes).unwrap_err()
}

#[test]
fn every_encoding_and_line_end_gives_the_same_values() {
    for text in ["{\"a\": \"é😀\"}\n{\"b\": 1}\n", "# note\na: é😀\n---\n---\nb: 1\n"] {
        for text in [text.to_owned(), text.replace('\n', "\r\n"), text.replace('\n', "\r")] {
            for text in [format!("\u{feff}{text}"), text] {
                let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
                for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                    assert_eq!(documents(bytes), Ok(vec![json!({"a": "é😀"}), json!({"b": 1})]), "{text:?}");
                }
            }
        }
    }
}

#[test]
fn errors_give_the_file_the_position_and_the_cause() {
    assert_eq!(refusal("{\n \"é\": 1,\n \"é\" 2}"), "in:3:6: not valid JSON: expected `:`");
    assert_eq!(refusal("{\"a\": [1"), "in:1:8: the JSON ends too early");
    assert_eq!(refusal(*b"a: 1\nb: caf\xe9"), "in:2:7: this is not UTF-8 or UTF-16 text");
    assert_eq!(refusal(*b"\x1f\x8b\x08\0"), "in:1:2: this is not UTF-8 or UTF-16 text");
    let broken = refusal("a: 1\nurl: \"https://hooks.example/secret\" b: 2\n");
    assert!(broken.starts_with("in:2:") && broken.contains("YAML") && !broken.contains("secret"), "{broken}");
}

#[test]
fn deep_nesting_is_refused_but_brackets_in_strings_are_not() {
    assert_eq!(refusal("[".repeat(100_000)), "in:1:65: nested deeper than 64 levels");
    for yaml in [
        format!("a: {}", "[".repeat(100_000)),
        "- ".repeat(100_000),
        format!("a: {}{}", "[".repeat(70), "]".repeat(70)),
    ] {
        let refusal = refusal(yaml);
        assert!(refusal.ends_with("nested deeper than 64 levels"), "{refusal}");
    }
    assert!(documents(json!([format!("\"{}", "[".repeat(99))]).to_string()).is_ok());
}

#[test]
fn aliases_work_but_cannot_blow_up() {
    assert_eq!(documents("a: &x {k: no}\nb: *x"), Ok(vec![json!({"a": {"k": "no"}, "b": {"k": "no"}})]));
    let level = |n: u32| format!("l{n}: &l{n} [{}]\n", vec![format!("*l{}", n - 1); 9].join(","));
    let deep = format!("l0: &l0 [x]\n{}", (1..10).map(level).collect::<String>());
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(90));
    for bomb in [deep, wide] {
        let refusal = refusal(bomb);
        assert!(refusal.ends_with("its YAML aliases expand beyond the limit"), "{refusal}");
    }
}

#[test]
fn a_file_over_the_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((1 << 20) + 1).unwrap();
    assert!(Input::read(file.path(), 1).unwrap_err().cause.ends_with("is larger than the limit of 1 MiB"));
}

#[test]
fn a_policy_is_the_resource_or_its_spec_and_has_no_misspelt_field() {
    let read =
        |text: &str| policy::read(&Input::from_bytes("in", text).unwrap()).map_err(|problem| problem.cause);
    for text in [
        "repair: {mode: Act}",
        "spec: {repair: {mode: Act}}",
        "kind: Namespace\n---\nkind: RetirementPolicy\nmetadata: {name: default}\nspec: {repair: {mode: Act}}",
        r#"{"kind": "List", "items": [{"kind": "RetirementPolicy", "spec": {"repair": {"mode": "Act"}}}]}"#,
    ] {
        assert_eq!(read(text).unwrap().rules.repair.mode, Mode::Act, "{text}");
    }
    for (text, cause) in [
        ("repair: {mod: Act}", "in: spec.repair.mod is not a field of the policy"),
        (
            "overrides: [{groups: [a], budgets: {}}]",
            "in: spec.overrides[0].budgets is not a field of the policy",
        ),
        ("kind: Deployment", "in: there is no RetirementPolicy in it"),
        ("", "in: there is no RetirementPolicy in it"),
        (
            "kind: RetirementPolicy\nmetadata: {name: mine}",
            "in: a cluster would ignore this RetirementPolicy",
        ),
    ] {
        assert_eq!(read(text).unwrap_err(), cause);
    }
}

#[test]
fn a_policy_that_the_api_server_would_refuse_is_refused_with_its_field() {
    let cases = documents(include_str!("../../tests/cli/inputs/refused-policies.yaml")).unwrap();
    for case in objects(&cases) {
        let refusal =
            policy::read(&Input::from_bytes("in", case["spec"].to_string()).unwrap()).unwrap_err().cause;
        assert!(refusal.contains(case["field"].as_str().unwrap()), "{case}: {refusal}");
    }
    let spaced = Input::from_bytes("in", "teardownUntil: 2027-03-01 09:00:00Z").unwrap();
    assert!(policy::read(&spaced).unwrap_err().cause.ends_with("such as 2027-01-31T18:00:00Z"));
    let with_nulls = "budget: {nodes: 20%, maxNodes: null}\nrepair:\n";
    assert!(policy::read(&Input::from_bytes("in", with_nulls).unwrap()).is_ok());
}

#[test]
fn a_no_break_space_is_named_since_nobody_can_see_it() {
    let refusal = Input::from_bytes("in", "a:\u{a0}1\nb: 2\n").unwrap().documents::<Value>().unwrap_err();
    assert_eq!(refusal.cause, "in:1:3: a no-break space follows the colon");
}
