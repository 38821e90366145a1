//! An outage under many clients: how hard they hit the server, and how soon they fail and recover.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use redonce::Outcome;
use redonce_testkit::Fault;
use tokio::time::sleep_until;

use super::{
    Stage,
    contender::{Contender, Kind, Sale},
    report::Row,
};
use crate::output::{millis, percentile, time};

const CLIENTS: usize = 200;
/// Each client starts a call this often, whether or not its last has ended.
const PERIOD: Duration = Duration::from_millis(200);
const BEFORE: Duration = Duration::from_millis(400);
const OUTAGE: Duration = Duration::from_secs(3);
const AFTER: Duration = Duration::from_millis(2600);

pub(super) async fn run(stage: &Stage) -> anyhow::Result<Vec<Row>> {
    // One after another, so that no client's retries take processor time from the next.
    let mut rows = Vec::new();
    for kind in Kind::ALL {
        rows.push(endure(stage, kind).await?);
    }
    Ok(rows)
}

/// The server still accepts connections, as an overloaded one does, and drops every write.
async fn endure(stage: &Stage, kind: Kind) -> anyhow::Result<Row> {
    let relay = stage.relay()?;
    let clients =
        try_join_all((0..CLIENTS).map(|_| Contender::connect(kind, stage, relay.addr()))).await?;
    let sale = Sale::open(&stage.direct, &stage.prefix, "outage", kind).await?;
    let start = Instant::now();
    let (down, up) = (start + BEFORE, start + BEFORE + OUTAGE);

    let rounds = (BEFORE + OUTAGE + AFTER).div_duration_f64(PERIOD) as usize;
    let call = |order: usize| {
        let (sale, contender) = (sale.clone(), clients[order % CLIENTS].clone());
        tokio::spawn(async move {
            sleep_until((start + PERIOD.mul_f64(order as f64 / CLIENTS as f64)).into()).await;
            sale.order(&contender, order).await
        })
    };
    let calls = try_join_all((0..rounds * CLIENTS).map(call));
    sleep_until(down.into()).await;
    relay.inject_randomly(&[Fault::CutRequest], "HINCRBY", 1.0, 0);
    sleep_until(up.into()).await;
    relay.heal();
    let (requests, dials) = (relay.faults(), relay.accepted() - CLIENTS);
    let told = calls.await?;
    join_all(clients.iter().map(Contender::close)).await;

    let failed = told
        .iter()
        .filter(|told| matches!(told.result, Err(Outcome::NotExecuted | Outcome::Unknown)));
    let to_fail = percentile(&mut failed.map(|told| told.took).collect::<Vec<_>>(), 0.5);
    let back = |client| {
        let successes =
            told.iter().filter(|told| told.order % CLIENTS == client && told.result.is_ok());
        successes
            .filter_map(|told| (told.started + told.took).checked_duration_since(up))
            .min()
            .unwrap_or(AFTER)
    };
    let to_recover = percentile(&mut (0..CLIENTS).map(back).collect::<Vec<_>>(), 0.5);

    let mut row = sale.audit(&stage.direct, requests).await?;
    row.measure("requests", requests);
    row.measure("dials", dials);
    row.measure("fail_ms", millis(to_fail));
    row.measure("recover_ms", millis(to_recover));
    row.remark = format!(
        "{requests} writes and {dials} dials hit the server; median {} to fail, {} to recover",
        time(to_fail),
        time(to_recover)
    );
    Ok(row)
}
