//! Frameworks that know what to do about a broken connection, on a listener that disconnects.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::Duration,
};

use redonce_testkit::{Relay, Server, eventually};

use crate::{program::Program, sidecar::Sidecar};

const OUTAGE: Duration = Duration::from_secs(10);
const LISTENER: &str = "[[proxy.listeners]]\nlisten = '0'\non_failure = 'disconnect'";

pub(crate) struct Site {
    pub(crate) proxy: Sidecar,
    pub(crate) relay: Relay,
    pub(crate) server: Server,
}

impl Site {
    pub(crate) fn start() -> Self {
        let server = Server::start();
        let relay = Relay::start(&server).unwrap();
        Self { proxy: Sidecar::start(&relay.url(), LISTENER), relay, server }
    }

    /// Python, with arguments that are separated by spaces.
    pub(crate) fn python(&self, args: &str) -> Command {
        let url = format!("redis://{}", self.proxy.listeners[0]);
        let mut command = Command::new("python3");
        command.arg("-B").args(args.split(' ')).envs([("REDIS_URL", &url), ("RQ_REDIS_URL", &url)]);
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/python"));
        command
    }

    async fn cut_off_the_server(&self) {
        assert!(self.relay.open() > 0, "there is no connection to cut");
        self.relay.reset_new();
        self.relay.reset_open().await;
    }
}

async fn outlives_an_outage(worker: &str, one_job: &str) {
    let site = Site::start();
    let path = site.server.folder().join("worker.log");
    let log = File::create(&path).unwrap();
    let mut worker =
        Program::start(site.python(worker).stdout(log.try_clone().unwrap()).stderr(log));
    let said = || fs::read_to_string(&path).unwrap();
    let does_a_job = || Program::start(&mut site.python(one_job)).0.wait().unwrap().success();
    assert!(does_a_job(), "{}", said());
    eventually("the worker waits again", || site.proxy.metric("redonce_waiters") == 1).await;

    site.cut_off_the_server().await;
    tokio::time::sleep(OUTAGE).await;
    // Each dial that was turned away is a fault.
    assert!(site.relay.faults() > 1);
    site.relay.heal();

    assert!(worker.is_running(), "the worker exited: {}", said());
    assert!(does_a_job() && worker.is_running(), "{}", said());
}

#[tokio::test]
async fn a_celery_worker_outlives_an_outage_and_takes_jobs_after_it() {
    outlives_an_outage("-m celery --app celery_jobs worker --pool solo", "celery_jobs.py").await;
}

#[tokio::test]
async fn an_rq_worker_outlives_an_outage_and_takes_jobs_after_it() {
    outlives_an_outage("-m rq.cli worker", "rq_jobs.py").await;
}

#[tokio::test]
async fn a_cache_that_falls_back_on_connection_errors_serves_every_request() {
    let site = Site::start();
    let mut cache =
        Program::start(site.python("cache.py").stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut rounds = BufReader::new(cache.0.stdout.take().unwrap()).lines();
    let mut serve = || {
        writeln!(cache.0.stdin.as_ref().unwrap()).unwrap();
        rounds.next().expect("the cache exited").unwrap()
    };
    assert_eq!(serve(), "200 cache");

    site.cut_off_the_server().await;
    assert_eq!(serve(), "200 database");

    site.relay.heal();
    eventually("the cache is used again", || {
        let round = serve();
        assert!(!round.contains("failed"), "{round}");
        round == "200 cache"
    })
    .await;
}
