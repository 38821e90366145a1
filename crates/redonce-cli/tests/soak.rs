//! A proxy under faults, reloads and clients that come and go must end as it began. It reads
//! `/proc`, and so needs Linux. Run `scripts/soak`.

#[path = "cli/pipeliners.rs"]
mod pipeliners;
#[path = "cli/sidecar.rs"]
mod sidecar;

use std::time::{Duration, Instant};

use pipeliners::Pipeliners;
use redonce_testkit::{Fault, Relay, Server};
use sidecar::Sidecar;

/// Longer than a ledger lives, which is how one ends whose deletion was cut.
const REST: Duration = Duration::from_secs(130);

#[derive(Debug)]
struct Holdings {
    resident_kb: u64,
    tasks: u64,
    descriptors: usize,
    connections: usize,
    own_keys: usize,
}

struct Soak {
    server: Server,
    relay: Relay,
    proxy: Sidecar,
    rounds: u64,
}

fn settings(round: u64) -> String {
    format!(
        "client_name = 'round-{round}'
         timeouts = {{ command = '200ms', deadline = '6s' }}
         retry = {{ max_retries = 50, budget = inf }}
         breaker.enabled = false
         idempotency_ttl = '10s'
         [[proxy.cached]]
         prefix = 'page:'"
    )
}

impl Soak {
    async fn run(&mut self, time: Duration) {
        let faults = [Fault::CutReply, Fault::CutRequest, Fault::HalveReply, Fault::HalveRequest];
        self.relay.inject_randomly(&faults, "", 0.01, self.rounds);
        self.server.run("DEL orders:0");
        let (end, orders) =
            (Instant::now() + time, Pipeliners::start(&[&self.proxy.addr().to_string()]));
        while Instant::now() < end {
            self.rounds += 1;
            self.visit();
            orders.progress().await;
            match self.rounds % 20 {
                0 => _ = self.proxy.reload(&settings(self.rounds)).await,
                7 => self.relay.silence_open(),
                13 => _ = self.proxy.reload("not TOML").await,
                _ => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
        assert_eq!(orders.finish(&self.server), 1);
        self.relay.heal();
    }

    /// Clients of each kind, some of which leave in the middle.
    fn visit(&self) {
        let round = self.rounds;
        let page = format!("page:{}", round % 100);
        for (asked, abandoned) in [
            (format!("CLIENT SETNAME c{round}; SET cart:{round} x EX 5"), "INCR left"),
            (format!("GET {page}; SET {page} text EX 2; GET {page}"), "GET page:missing"),
            (format!("SET large {}", "x".repeat(100_000)), "GET large"),
            (format!("REDONCE.ONCE id{round} INCR once"), "EVAL return(1) 0"),
            ("HELLO 3; SUBSCRIBE news".into(), "PUBLISH news hello"),
            ("SELECT 1; WATCH n; MULTI; INCR n; EXEC; WATCH n".into(), "MULTI"),
            ("RPUSH jobs one; BLPOP jobs 1".into(), "BLPOP none 0"),
        ] {
            let mut client = self.proxy.client();
            client.ask(&asked);
            client.send(abandoned);
        }
    }

    /// What it holds once the load has gone. A reload first, so that idle connections, of which a
    /// pool keeps as many as it happened to need, are not counted.
    async fn holdings(&mut self) -> Holdings {
        self.rounds += 1;
        self.proxy.reload(&settings(self.rounds)).await;
        self.proxy.client().ask("INCR n");
        tokio::time::sleep(REST).await;
        let folder = format!("/proc/{}", self.proxy.child.id());
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        let resident = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
        let keys = |db| {
            let mut connection = self.server.connection().unwrap();
            let mut listing = redis::pipe();
            listing.cmd("SELECT").arg(db).ignore().keys("redonce:*");
            listing.query::<(Vec<String>,)>(&mut connection).unwrap().0.len()
        };
        Holdings {
            resident_kb: resident.parse().unwrap(),
            descriptors: std::fs::read_dir(format!("{folder}/fd")).unwrap().count(),
            tasks: self.proxy.metric("redonce_proxy_tasks"),
            connections: self.server.query::<String>("CLIENT LIST").matches("name=round-").count(),
            own_keys: keys(0) + keys(1),
        }
    }
}

#[tokio::test]
async fn it_ends_as_it_began() {
    let minutes: u64 = std::env::var("REDONCE_MINUTES").map_or(20, |it| it.parse().unwrap());
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), &settings(0));
    let mut soak = Soak { server, relay, proxy, rounds: 0 };

    // The allocator keeps the pages of the first load, so that is where it begins.
    soak.run(Duration::from_secs(60)).await;
    let before = soak.holdings().await;
    println!("before: {before:?}");
    soak.run(Duration::from_secs(60 * minutes)).await;
    let after = soak.holdings().await;
    println!("after:  {after:?}");
    println!(
        "{} clients, {} faults, {} reloads, {} calls, {} recovered replies",
        7 * soak.rounds,
        soak.relay.faults(),
        soak.proxy.metric("redonce_proxy_reloads"),
        soak.proxy.metric("db_client_operation_duration_count"),
        soak.proxy.metric("redonce_replies_recovered"),
    );

    assert!(soak.relay.faults() > 100);
    assert!(after.resident_kb <= before.resident_kb * 5 / 4);
    assert!(after.tasks <= before.tasks && after.descriptors <= before.descriptors);
    assert!(after.connections <= before.connections && after.own_keys <= before.own_keys);
}
