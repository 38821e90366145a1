//! Job workers through the proxy, while one request or reply in fifty is cut behind it.

use std::{
    collections::HashMap,
    fs::{self, File},
};

use redonce_testkit::Fault;

use crate::{outage::Site, program::Program};

const JOBS: usize = 1000;

/// Each job adds one to a field of its own, which it reaches without the relay.
async fn runs_each_job_once(worker: &str, producer: &str) {
    let site = Site::start();
    let cuts = [Fault::CutRequest, Fault::HalveRequest, Fault::CutReply, Fault::HalveReply];
    site.relay.inject_randomly(&cuts, "", 0.02, 1);
    let path = site.server.folder().join("worker.log");
    let log = File::create(&path).unwrap();
    let start = |args: &str| {
        let mut command = site.python(args);
        command.env("DIRECT_URL", site.server.url());
        Program::start(command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap()))
    };
    let said = || fs::read_to_string(&path).unwrap();
    let mut workers = [worker; 2].map(start);

    assert!(start(&format!("{producer} {JOBS}")).0.wait().unwrap().success(), "{}", said());
    let done = || site.server.query::<usize>("HLEN done");
    while let before @ ..JOBS = done() {
        assert!(workers.iter_mut().all(Program::is_running), "{}", said());
        redonce_testkit::eventually(&format!("over {before} jobs are done"), || done() > before)
            .await;
    }

    let runs: HashMap<usize, usize> = site.server.query("HGETALL done");
    assert!((0..JOBS).all(|job| runs[&job] == 1), "{runs:?}");
    let [recovered, bare] =
        ["redonce_replies_recovered", "redonce_writes_unprotected"].map(|it| site.proxy.metric(it));
    println!("{} cuts, {recovered} replies recovered", site.relay.faults());
    assert!(site.relay.faults() >= 20 && recovered > 0 && bare == 0, "{}", site.proxy.log());
}

#[tokio::test]
async fn celery_runs_each_job_once() {
    runs_each_job_once("-m celery --app celery_jobs worker --pool solo", "celery_jobs.py").await;
}

#[tokio::test]
async fn rq_runs_each_job_once() {
    runs_each_job_once("-m rq.cli worker --worker-class rq.SimpleWorker", "rq_jobs.py").await;
}
