//! A flash sale, with random faults between the proxy and the server.

use std::process::Command;

use redonce_testkit::Fault;

use crate::cues::Stage;

pub(crate) const STOCK: i64 = 2000;

pub(crate) struct Sale {
    pub(crate) stage: Stage,
}

impl Sale {
    pub(crate) fn open() -> Self {
        let stage = Stage::behind_the_proxy();
        stage.server.run(&format!("SET stock {STOCK}"));
        let cuts = [Fault::CutRequest, Fault::HalveRequest, Fault::CutReply, Fault::HalveReply];
        stage.relay.inject_randomly(&cuts, "stock", 0.01, 1);
        stage.relay.inject(Fault::CutReply, "stock");
        stage.relay.inject(Fault::Silence, "stock");
        Self { stage }
    }

    /// Each piece was taken off once, though there were faults beyond those that cues asked for.
    pub(crate) fn assert_sold_out(&self) {
        let Stage { server, relay, .. } = &self.stage;
        // A client sells with one of the two. Redisson's semaphore uses the other.
        let decrements = server.calls("decr").max(server.calls("decrby"));
        assert_eq!((server.get("stock"), decrements), (0, STOCK as u64));
        assert!(relay.faults() >= self.stage.cued() + 2);
    }
}

/// Runs a program that loses a reply in each feature, and then sells all the stock.
pub(crate) async fn sells_out_on_cue(program: Command) {
    let sale = Sale::open();
    sale.stage.play(program).await;
    sale.assert_sold_out();
}
