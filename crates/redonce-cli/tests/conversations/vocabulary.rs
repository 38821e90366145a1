//! Single commands, drawn from `commands.txt` and `scripts.txt`, and mistakes in them.

use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;

use crate::conversation::Command;

static FAMILIES: LazyLock<Vec<Vec<&str>>> =
    LazyLock::new(|| include_str!("commands.txt").split("\n\n").map(lines).collect());
static SCRIPTS: LazyLock<Vec<&str>> = LazyLock::new(|| lines(include_str!("scripts.txt")));

fn lines(text: &str) -> Vec<&str> {
    text.lines().filter(|line| *line != "#" && !line.starts_with("# ")).collect()
}

pub(crate) struct Vocabulary {
    pub(crate) rng: Rng,
    /// Only a few families, so that a conversation's commands meet on the same keys.
    families: Vec<&'static [&'static str]>,
    /// Whether a value may be far longer than a socket's buffer.
    pub(crate) large_values: bool,
    last_stream_id: u32,
}

impl Vocabulary {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let count = rng.usize(1..=3);
        let families = (0..count).map(|_| &FAMILIES[rng.usize(..FAMILIES.len())][..]).collect();
        Self { rng, families, large_values: false, last_stream_id: 0 }
    }

    pub(crate) fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// A data command that names its keys.
    pub(crate) fn data(&mut self) -> Command {
        let family = self.families[self.rng.usize(..self.families.len())];
        let template = if self.one_in(4) { family[0] } else { self.pick(family) };
        self.command(template)
    }

    /// A command in the notation of `commands.txt`, now and then with a mistake.
    pub(crate) fn command(&mut self, template: &str) -> Command {
        let mut words = Vec::new();
        for choices in template.trim_start_matches('!').split(' ') {
            let choice = self.pick(&choices.split('|').collect::<Vec<_>>());
            match choice {
                "" => {}
                "+" => words.push("+".into()),
                _ => words.extend(choice.split('+').map(|word| self.word(word))),
            }
        }
        if !template.starts_with('!') && self.one_in(20) {
            self.spoil(&mut words);
        }
        if self.one_in(2) {
            words[0] = words[0].to_ascii_uppercase().into();
        }
        Command::new(words)
    }

    fn spoil(&mut self, words: &mut Vec<Bytes>) {
        // None is a valid time, which would make a key expire or a command block in mid-run.
        let junk = self.pick(&["nope", "", "-1", "99999999999999999999"]).into();
        match self.rng.u8(..7) {
            0 => words[0] = "nosuch".into(),
            1 | 2 if words.len() > 1 => words.truncate(self.rng.usize(1..words.len())),
            3..=5 if words.len() > 1 => {
                let at = self.rng.usize(1..words.len());
                words[at] = junk;
            }
            _ => words.push(junk),
        }
    }

    fn word(&mut self, word: &str) -> Bytes {
        let choices: &[&'static str] = match word {
            "$s" | "$l" | "$h" | "$e" | "$z" | "$x" | "$g" if self.one_in(16) => {
                return self.word("$k");
            }
            "$s" | "$l" | "$h" | "$e" | "$z" | "$x" | "$g" | "$p" => {
                return format!("{}{}", &word[1..], self.pick(&[1, 1, 2])).into();
            }
            "$k" => &["s1", "s1", "s2", "l1", "h1", "e1", "z1", "x1", "none", "", "a key\r\n"],
            "$v" if self.large_values && self.one_in(3) => {
                return vec![self.rng.alphabetic() as u8; 1 << self.rng.u8(10..=19)].into();
            }
            "$v" if self.one_in(12) => return Bytes::from_static(b"\0\xff\r\n$-1\r\n"),
            "$v" => &["a", "b", "7", "41", "-3", "2.5", "", "two words", "9007199254740993", "é"],
            "$m" => &["a", "a", "b", "c", "7"],
            "$n" => &["0", "1", "1", "2", "5"],
            "$o" => &["0", "0", "1", "-1", "-2", "9"],
            "$i" => &["1", "2", "-5", "0", "100", "9007199254740993", "9223372036854775807"],
            "$f" => &["1", "2", "0.1", "-1.5", "3e20", "0", "inf"],
            "$t" => &["1000", "5000"],
            "$T" => &["2000000", "7000000"],
            "$A" => &["9000000000000", "9100000000000"],
            "$d" => &["0", "1-1", "2-1", "3-1"],
            "$D" => {
                self.last_stream_id += 1;
                return format!("{}-1", self.last_stream_id).into();
            }
            "$c" => &["news", "news", "notes", "other"],
            "$script" => return self.pick(&SCRIPTS).replace("\\n", "\n").into(),
            _ => return word.to_owned().into(),
        };
        self.pick(choices).into()
    }
}
