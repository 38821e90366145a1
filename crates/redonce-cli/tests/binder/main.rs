//! Gives the same settings files to Spring Boot and to `redonce check`, which must read the same
//! values or say that it can't tell. Run `scripts/test-binder`.

mod cases;

use std::{path::Path, process::Command};

use cases::Case;
use serde_json::{Value, json};

const JUDGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/binder/judge/target");
/// The findings that say that a value is not known.
const DOUBTS: [&str; 4] = ["unresolved", "build-marker", "driver-assumed", "invalid-host"];
/// The findings that say that the application does not start.
const REFUSALS: [&str; 3] = ["invalid-value", "invalid-profile", "bare-ssl"];

/// Spring's verdict on each of the folders, which are named by their case's number.
fn ask_spring(boot: &str, root: &Path, cases: &[Case]) -> Vec<Value> {
    let line = |(at, case): (usize, &Case)| format!("{}/{at}\t{}\n", root.display(), case.profiles);
    let list = root.join("list");
    std::fs::write(&list, cases.iter().enumerate().map(line).collect::<String>()).unwrap();
    let jars = std::fs::read_to_string(format!("{JUDGE}/{boot}/classpath")).unwrap();
    let output = Command::new("java")
        .args(["-XX:TieredStopAtLevel=1", "-cp", &format!("{JUDGE}/{boot}/classes:{jars}")])
        .args(["io.redonce.judge.Judge".as_ref(), list.as_os_str()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let verdicts = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    verdicts.map(Result::unwrap).collect()
}

/// The report, or the message of a refusal to read the file.
fn ask_check(boot: &str, folder: &Path, case: &Case) -> Result<Value, String> {
    let mut check = Command::new(env!("CARGO_BIN_EXE_redonce"));
    check.args(["check", "--json", "--boot-version", boot]).arg(folder.join(&case.files[0].0));
    if !case.profiles.is_empty() {
        check.args(["--profile", &case.profiles]);
    }
    let output = check.output().unwrap();
    match output.status.code() {
        Some(0 | 1) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        Some(2) => Err(String::from_utf8(output.stderr).unwrap()),
        other => panic!("{}: exit {other:?}", case.name),
    }
}

#[derive(Debug, PartialEq)]
enum Agreement {
    Same,
    BothRefuse,
    CannotTell,
    Differs(String),
}

fn compare(spring: &Value, report: Result<Value, String>, case: &Case) -> Agreement {
    let refused = spring.get("refused");
    let report = match report {
        Ok(report) => report,
        Err(_) if refused.is_some() => return Agreement::BothRefuse,
        Err(_) if case.may_be_unreadable => return Agreement::CannotTell,
        Err(message) => return Agreement::Differs(format!("check refuses it: {message}")),
    };
    let findings = report["findings"].as_array().unwrap();
    let finds = |codes: &[&str]| findings.iter().any(|it| codes.iter().any(|c| it["code"] == *c));
    match (refused, finds(&REFUSALS)) {
        (Some(_), true) => return Agreement::BothRefuse,
        (Some(_), false) if finds(&DOUBTS) => return Agreement::CannotTell,
        (Some(why), false) => return Agreement::Differs(format!("Spring refuses it: {why}")),
        (None, true) => return Agreement::Differs(format!("Spring takes it as {spring}")),
        (None, false) => {}
    }
    // `check` never shows a password, and so has to say when it is not what it looks like.
    if let Some(written) = case.password {
        let is_misread = spring["password"].as_str().unwrap_or_default() != written;
        if is_misread != finds(&["misread-value", "ignored-key", "unknown-key"]) && !finds(&DOUBTS)
        {
            return Agreement::Differs(format!("Spring's password is {}", spring["password"]));
        }
    }

    let mut agreement = Agreement::Same;
    for (name, theirs) in spring.as_object().unwrap().iter().filter(|it| it.0 != "password") {
        let ours = &report["settings"][name];
        if normal(name, ours) == normal(name, theirs) {
            continue;
        } else if finds(&["driver-assumed"]) || (finds(&DOUBTS) && ours.is_null()) {
            agreement = Agreement::CannotTell;
        } else {
            return Agreement::Differs(format!(
                "{name} is {theirs} to Spring, and {ours} to check"
            ));
        }
    }
    agreement
}

/// Spring keeps nodes in a set, and to a driver a timeout of zero is none.
fn normal(name: &str, value: &Value) -> Value {
    match value {
        Value::Array(nodes) => {
            let nodes = nodes.iter().map(|node| node.to_string().replace(['[', ']'], ""));
            json!(nodes.collect::<std::collections::BTreeSet<_>>())
        }
        _ if value == 0 && name.starts_with("co") => Value::Null,
        _ => value.clone(),
    }
}

#[test]
fn check_reads_what_spring_reads_or_says_that_it_cannot_tell() {
    let boots = std::env::var("REDONCE_BOOTS").expect("run scripts/test-binder");
    let (root, cases) = (tempfile::tempdir().unwrap(), cases::all());
    for (at, case) in cases.iter().enumerate() {
        let folder = root.path().join(at.to_string());
        std::fs::create_dir(&folder).unwrap();
        case.files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
    }

    let mut differences = Vec::new();
    for boot in boots.split(' ') {
        let verdicts = ask_spring(boot, root.path(), &cases);
        assert_eq!(verdicts.len(), cases.len());
        let (mut same, mut refused, mut doubted) = (0, 0, 0);
        for (at, (case, verdict)) in cases.iter().zip(&verdicts).enumerate() {
            match compare(verdict, ask_check(boot, &root.path().join(at.to_string()), case), case) {
                Agreement::Same => same += 1,
                Agreement::BothRefuse => refused += 1,
                Agreement::CannotTell => doubted += 1,
                Agreement::Differs(how) => {
                    differences.push(format!("{boot}: {}: {how}", case.name))
                }
            }
        }
        println!("Boot {boot}: {same} the same, {refused} refused by both, {doubted} not told");
        assert!(doubted * 10 < same, "it is no use to say that of most files");
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
