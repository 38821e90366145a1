//! The files that Spring and `redonce check` are given.

use std::path::Path;

#[derive(Clone, Default)]
pub(crate) struct Case {
    pub(crate) name: String,
    /// By name. The first is the one that is checked.
    pub(crate) files: Vec<(String, Vec<u8>)>,
    pub(crate) profiles: String,
    /// What its author takes the password to be.
    pub(crate) password: Option<&'static str>,
    /// Whether `check` may ask for the file to be saved in another way.
    pub(crate) may_be_unreadable: bool,
}

pub(crate) fn all() -> Vec<Case> {
    let applications = applications();
    let mut cases: Vec<_> = applications.iter().flat_map(saved_otherwise).collect();
    cases.extend(applications);
    cases.extend(values());
    // A folder with more files, each of which is an application's only one.
    if let Some(folder) = std::env::var_os("REDONCE_SPRING_FILES") {
        gather(folder.as_ref(), &mut cases);
    }
    cases
}

fn applications() -> Vec<Case> {
    let application = |text: &str| {
        let mut parts = text.split("\n-- ");
        let title = parts.next().unwrap();
        let file = |part: &str| {
            let (name, text) = part.split_once('\n').unwrap();
            (name.into(), format!("{text}\n").into())
        };
        let profiles = title.split_once(" with ").unwrap_or_default().1.into();
        Case { name: title.into(), files: parts.map(file).collect(), profiles, ..Case::default() }
    };
    include_str!("applications.txt").split("\n== ").skip(1).map(application).collect()
}

/// The application as other editors and other hands would have saved it.
fn saved_otherwise(case: &Case) -> Vec<Case> {
    type Change = fn(&str) -> Vec<u8>;
    let changes: [(&str, Change); 11] = [
        ("CRLF", |text| text.replace('\n', "\r\n").into()),
        ("CR", |text| text.replace('\n', "\r").into()),
        ("a byte-order mark", |text| format!("\u{feff}{text}").into()),
        ("no last line end", |text| text.trim_end().into()),
        ("spaces at line ends", |text| text.replace('\n', "  \n").into()),
        ("tabs at line ends", |text| text.replace('\n', "\t\n").into()),
        ("tabs for spaces", |text| text.replace("  ", "\t").into()),
        ("no-break spaces", |text| text.replace(": ", ":\u{a0}").replace('=', "=\u{a0}").into()),
        ("comments at line ends", |text| text.replace('\n', " # why\n").into()),
        ("an encoding: ISO 8859-1", |text| [b"# caf\xe9\n", text.as_bytes()].concat()),
        ("an encoding: UTF-16", |text| {
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
        }),
    ];
    let changed = |(how, change): (&str, Change)| {
        let file = |(name, text): &(String, Vec<u8>)| {
            (name.clone(), change(str::from_utf8(text).unwrap()))
        };
        Case {
            name: format!("{}, with {how}", case.name),
            files: case.files.iter().map(file).collect(),
            may_be_unreadable: how.starts_with("an encoding"),
            ..case.clone()
        }
    };
    changes.map(changed).into()
}

/// Each key's values, with `|` between them.
const VALUES: [(&str, &str); 8] = [
    (
        "timeout",
        "500|5_000|0500|0x1F4|500ms|500MS|500 ms|0.5s|1.5|1e3|2s|1m|1:30|PT0.5S|pt1m30s|P1D|-1|0|\
         +5s|'2s'|2sec|1,000|true|~||100us|5000L|${UNSET:3s}|${UNSET:}|${UNSET}|[1s]",
    ),
    ("port", "6380|06380|06370|0x18EC|6_380|6380.0|'6380'|63 80|70000|six||null|${UNSET:1}"),
    ("database", "3|03|010|09|-1|one||1.0|true"),
    ("ssl.enabled", "true|TRUE|yes|on|off|1|0|y|enabled||'true'"),
    ("host", "db|db.internal|10.0.0.1|10.1|no|db:6379|redis://db|::1|'db'||my_db"),
    ("cluster.nodes", "a:1|a:1,b:2|a:1, b:2|a:1,|[a:1, b:2]|a:1;b:2|a|a:1 b:2||redis://a:1"),
    (
        "url",
        "redis://db:1|redis://db|rediss://db:1/2|redis://:pw@db:1/|redis://u:p%40@db:1|db:1|\
         redis://u:p@w@db:1|redis://u:p#w@db:1|redis://my_db:1|redis://[::1]:1|REDIS://db:1|\
         redis://db:1/x|redis://db:1?timeout=1s|http://db:1|",
    ),
    (
        "password",
        "hunter2|123456|000415|000419|0x1F|1_000|1e3|1.50|12:30|yes|No|true|@bc|`bc|%bc|*bc|&bc|\
         !bc|a#b|a:b|a\\b|café|{a}|[a]|a$b|2024-01-02|+1|-|?a|>a",
    ),
];

fn values() -> Vec<Case> {
    let mut cases = Vec::new();
    for (key, values) in VALUES {
        for value in values.split('|') {
            for (extension, sign) in [("yml", ": "), ("properties", "=")] {
                let line = format!("spring.data.redis.{key}{sign}{value}");
                cases.push(Case {
                    files: vec![(format!("application.{extension}"), format!("{line}\n").into())],
                    name: line,
                    password: (key == "password").then_some(value),
                    ..Case::default()
                });
            }
        }
    }
    cases
}

fn gather(path: &Path, cases: &mut Vec<Case>) {
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    if path.is_dir() {
        path.read_dir().unwrap().for_each(|entry| gather(&entry.unwrap().path(), cases));
    } else if ["yml", "yaml", "properties"].contains(&&*extension) {
        cases.push(Case {
            name: path.display().to_string(),
            files: vec![(format!("application.{extension}"), std::fs::read(path).unwrap())],
            may_be_unreadable: true,
            ..Case::default()
        });
    }
}
