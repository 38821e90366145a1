//! `[[proxy.cached]]` under plain cache-aside code, and the manual's examples of the lease commands.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Command, Stdio},
};

use redonce_testkit::{Server, eventually};

use crate::{
    program::{FOLDER, Program, client},
    sidecar::Sidecar,
};

/// No lease or copy ends by itself here, and only the wait for a `brief:` key does. Nor is a server that is
/// short of CPU taken for one that is down.
const RULES: &str = "
    timeouts = { connect = '30s', command = '30s', deadline = '60s' }
    [[proxy.cached]]\nprefix = 'product:'\nlease = '10m'\nmax_wait = '10m'
    outage_age = '10m'
    [[proxy.cached]]\nprefix = 'brief:'\nlease = '10m'\nmax_wait = '1s'";

fn client_of(proxy: &Sidecar, program: &str, script: &str) -> Command {
    client(program, &[script], &proxy.addr().port().to_string())
}

/// 1,000 callers in four processes, two behind each of two proxies.
struct Herd {
    processes: Vec<Program>,
    proxies: [Sidecar; 2],
}

impl Herd {
    fn start(server: &Server) -> Self {
        let proxies = [(); 2].map(|()| Sidecar::start(&server.url(), RULES));
        let start = |proxy| {
            let mut python = client_of(proxy, "python3", "python/herd.py");
            Program::start(python.stdin(Stdio::piped()).stdout(Stdio::piped()))
        };
        Self { processes: proxies.iter().chain(&proxies).map(start).collect(), proxies }
    }

    fn ask(&self, process: usize, key: &str, loader: &str) {
        writeln!(self.processes[process].0.stdin.as_ref().unwrap(), "{key} {loader}").unwrap();
    }

    /// How many loads a process made, unless it died.
    fn answer(&mut self, process: usize) -> Option<u64> {
        let output = self.processes[process].0.stdout.as_mut().unwrap();
        BufReader::new(output).lines().next().map(|line| line.unwrap().parse().unwrap())
    }

    /// The loads behind each proxy, when all ask for `key`.
    fn loads(&mut self, key: &str, loader: &str) -> [u64; 2] {
        (0..4).for_each(|process| self.ask(process, key, loader));
        [0, 1].map(|proxy| self.answer(proxy).unwrap() + self.answer(proxy + 2).unwrap())
    }

    /// Returns when each proxy has a copy of `key`. A read leaves none if it goes untracked on a busy
    /// machine, or if word of a change overtakes it.
    async fn await_copies(&self, key: &str) {
        for proxy in &self.proxies {
            let before = proxy.metric("redonce_cache_near_hits");
            eventually("it has a near copy", || {
                // As the same login as redis-py, whose copies these are.
                proxy.client().ask(&format!("HELLO 3; GET {key}"));
                proxy.metric("redonce_cache_near_hits") > before
            })
            .await;
        }
    }

    fn metric(&self, name: &str) -> u64 {
        self.proxies.iter().map(|proxy| proxy.metric(name)).sum()
    }
}

#[tokio::test]
async fn a_thousand_plain_callers_load_a_key_once_and_a_known_one_never_in_an_outage() {
    let server = Server::start();
    let mut herd = Herd::start(&server);
    assert_eq!(herd.loads("product:1", "stores").iter().sum::<u64>(), 1);

    herd.await_copies("product:1").await;
    let before = herd.metric("redonce_cache_invalidations");
    server.run("PEXPIRE product:1 1");
    eventually("it has expired", || herd.metric("redonce_cache_invalidations") == before + 2).await;
    assert_eq!(herd.loads("product:1", "stores").iter().sum::<u64>(), 1);

    herd.await_copies("product:1").await;
    server.kill();
    assert_eq!(herd.loads("product:1", "stores"), [0, 0]);
    assert_eq!(herd.loads("product:2", "stores"), [1, 1]);
}

#[tokio::test]
async fn a_loader_that_never_stores_or_dies_holds_nobody_for_good() {
    let server = Server::start();
    let mut herd = Herd::start(&server);
    assert_eq!(herd.loads("brief:1", "forgets"), [500, 500]);
    assert!(herd.metric("redonce_cache_wait_timeouts") > 0);

    let loads = herd.metric("redonce_cache_loads");
    herd.ask(0, "product:1", "dies");
    eventually("it loads", || herd.metric("redonce_cache_loads") > loads).await;
    (1..4).for_each(|process| herd.ask(process, "product:1", "stores"));
    assert_eq!(herd.answer(0), None);
    assert_eq!((1..4).map(|process| herd.answer(process).unwrap()).sum::<u64>(), 1);
}

/// Runs `script`, whose `source` must have the manual's example in `language`.
fn lease_example(program: &str, script: &str, (language, source): (&str, &str)) {
    let read = |path: &str| fs::read_to_string(Path::new(FOLDER).join(path)).unwrap();
    let page = read("../../../../docs/proxy-cache.md");
    let example = page.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next();
    assert!(read(source).contains(example.unwrap()), "the manual differs from {source}");

    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), "[[proxy.cached]]\nprefix = 'product:'");
    assert!(Program::start(&mut client_of(&proxy, program, script)).0.wait().unwrap().success());
    // One key's load takes longer than a lease. The other's first load fails, and the rest go on.
    assert_eq!(
        (server.get("loads"), server.query::<Vec<String>>("MGET product:42 product:43")),
        (1, vec!["row".to_owned(); 2])
    );
}

#[test]
fn the_manuals_lease_example_in_python() {
    lease_example("python3", "python/leases.py", ("python", "python/leases.py"));
}

#[test]
fn the_manuals_lease_example_in_node() {
    lease_example("node", "node/dist/leases.js", ("ts", "node/leases.ts"));
}
