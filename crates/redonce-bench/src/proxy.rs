//! The sidecar beside twemproxy, under `redis-benchmark`, and what idle clients cost it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::Context;
use redonce_testkit::{Server, free_port};

use crate::{
    Args,
    measure::{Contender, Sample, compare, verdict},
};

const IDLE_CLIENTS: usize = 5000;

pub(crate) fn redis_benchmark(
    name: &'static str,
    port: u16,
    test: &'static str,
    clients: u32,
    pipeline: u32,
) -> anyhow::Result<Contender<'static>> {
    Command::new("redis-benchmark")
        .arg("--version")
        .output()
        .context("redis-benchmark is not on PATH; scripts/bench fetches it")?;
    let turn = move |length: Duration| {
        // It takes a count and not a time. A few turns' worth keeps its start-up out of the rate.
        let requests = (length.as_secs_f64() * if pipeline == 1 { 3e5 } else { 3e6 }) as u64;
        // A pipeline that ends past the count can make it abort with "All clients disconnected".
        let requests = requests.next_multiple_of(pipeline.into());
        let numbers = format!(
            "-p {port} -t {test} -c {clients} -P {pipeline} -n {requests} -r 1000 -d 16 --csv"
        );
        let output = Command::new("redis-benchmark")
            .args(numbers.split(' '))
            .output()
            .expect("redis-benchmark runs");
        let text = String::from_utf8_lossy(&output.stdout);
        let fields: Vec<f64> = text
            .lines()
            .last()
            .unwrap_or_default()
            .split(',')
            .filter_map(|field| field.trim_matches('"').parse().ok())
            .collect();
        let [rate, _, _, p50, _, p99, _] = fields[..] else {
            panic!("{text}{}", String::from_utf8_lossy(&output.stderr))
        };
        Sample { rate, p50: p50 * 1000.0, p99: p99 * 1000.0, ..Sample::default() }
    };
    Ok(Contender { name, turn: Box::new(turn) })
}

/// Killed when dropped.
pub(crate) struct Listening(Child, pub(crate) u16);

impl Listening {
    /// A redonce proxy with its default settings.
    pub(crate) fn redonce(server: &Server) -> anyhow::Result<Self> {
        let (port, mut redonce) =
            (free_port()?, Command::new(std::env::current_exe()?.with_file_name("redonce")));
        redonce.args(["proxy", "--url", &server.url(), "--listen", &port.to_string()]);
        Self::start(&mut redonce, port)
    }

    fn start(command: &mut Command, port: u16) -> anyhow::Result<Self> {
        let child = command.stderr(Stdio::null()).spawn();
        let this = Self(
            child.with_context(|| {
                format!("can't run {}; scripts/bench provides it", command.get_program().display())
            })?,
            port,
        );
        let listens = |_: &u32| {
            TcpStream::connect(("127.0.0.1", port))
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
                .is_ok()
        };
        (0..500).find(listens).context("the proxy does not listen")?;
        Ok(this)
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Near hits through the proxy, beside a direct connection.
pub(crate) fn near(args: &Args) -> anyhow::Result<()> {
    let (server, port) = (Server::builder().try_start()?, free_port()?);
    let file = server.folder().join("redonce.toml");
    std::fs::write(&file, format!("url = '{}'\n[[proxy.cached]]\nprefix = 'key:'", server.url()))?;
    let mut redonce = Command::new(std::env::current_exe()?.with_file_name("redonce"));
    redonce.args(["proxy", "--listen", &port.to_string(), "--config"]).arg(file);
    let _ours = Listening::start(&mut redonce, port)?;
    (0..1000).for_each(|key| server.run(&format!("SET key:{key:012} {}", "x".repeat(16))));

    let ports = [("near hits", port), ("direct", server.addr().port())];
    let contenders = ports.map(|(name, port)| redis_benchmark(name, port, "get", 50, 16));
    let contenders = contenders.into_iter().collect::<Result<Vec<_>, _>>()?;
    let results = compare(args, "The proxy under redis-benchmark -t get -c 50 -P 16", &contenders);
    verdict("rate over a direct connection's", results.rate_over("near hits", "direct"), 1.0..);
    Ok(())
}

/// Two proxies with metrics, of which one keeps the data of `redonce top`.
fn cost_of_top(args: &Args, server: &Server) -> anyhow::Result<()> {
    let start = |top: &str| {
        let (mut redonce, port) =
            (Command::new(std::env::current_exe()?.with_file_name("redonce")), free_port()?);
        redonce.args([
            "proxy",
            "--admin",
            "0",
            "--url",
            &server.url(),
            "--listen",
            &port.to_string(),
        ]);
        Listening::start(redonce.env("REDONCE_PROXY_TOP", top), port)
    };
    let (with, without) = (start("true")?, start("false")?);
    for pipeline in [16, 1] {
        let ports = [("with top", with.1), ("without", without.1)];
        let contenders = ports.map(|(name, port)| redis_benchmark(name, port, "get", 50, pipeline));
        let title =
            format!("The proxy with --admin under redis-benchmark -t get -c 50 -P {pipeline}");
        let results =
            compare(args, &title, &contenders.into_iter().collect::<Result<Vec<_>, _>>()?);
        verdict("rate with top over without", results.rate_over("with top", "without"), 0.97..);
    }
    Ok(())
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    println!("\n## Proxy");
    let server = Server::builder().try_start()?;
    let (port, theirs, stats) = (free_port()?, free_port()?, free_port()?);
    let mut redonce = Command::new(std::env::current_exe()?.with_file_name("redonce"));
    let ours = Listening::start(
        redonce.args(["proxy", "--url", &server.url(), "--listen", &port.to_string()]),
        port,
    )?;
    let file = server.folder().join("nutcracker.yml");
    std::fs::write(
        &file,
        format!(
            "pool:\n  listen: 127.0.0.1:{theirs}\n  redis: true\n  servers:\n   - {}:1\n",
            server.addr()
        ),
    )?;
    let theirs = Listening::start(
        Command::new("nutcracker").arg("-c").arg(file).args([
            "-o",
            "/dev/null",
            "-a",
            "127.0.0.1",
            "-s",
            &stats.to_string(),
        ]),
        theirs,
    )?;
    (redis_benchmark("", server.addr().port(), "set", 1, 16)?.turn)(args.turn());

    for (test, pipeline, target) in [("get", 16, 2.0), ("incr", 16, 1.2), ("get", 1, 1.0)] {
        let ports =
            [("redonce", ours.1), ("twemproxy", theirs.1), ("direct", server.addr().port())];
        let contenders = ports.map(|(name, port)| redis_benchmark(name, port, test, 50, pipeline));
        let title = format!("redis-benchmark -t {test} -c 50 -P {pipeline}");
        let results =
            compare(args, &title, &contenders.into_iter().collect::<Result<Vec<_>, _>>()?);
        verdict("rate over twemproxy's", results.rate_over("redonce", "twemproxy"), target..);
    }

    cost_of_top(args, &server)?;

    let greet = |_| {
        let mut client = TcpStream::connect(("127.0.0.1", port))?;
        client.write_all(b"PING\r\n")?;
        client.read_exact(&mut [0; 7])?;
        Ok(client)
    };
    let _idle = (0..IDLE_CLIENTS)
        .map(greet)
        .collect::<std::io::Result<Vec<_>>>()
        .context("raise `ulimit -n`")?;
    let resident =
        Command::new("ps").args(["-o", "rss=", "-p", &ours.0.id().to_string()]).output()?.stdout;
    verdict(
        "MB resident with 5,000 idle clients",
        String::from_utf8(resident)?.trim().parse::<f64>()? / 1000.0,
        ..100.0,
    );
    Ok(())
}
