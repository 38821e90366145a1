//! Transactions and stock deductions under a request id.

use redonce::{Client, Deduction, Deductions};
use redonce_testkit::{Cluster, Fault, Relay, Server};

use crate::{proxy::PATIENT, sidecar::Sidecar};

const ORDER: &str = "MULTI; REDONCE.ONCE order-1; INCR {o}n; RPUSH {o}log x; EXEC";
const DONE: &str = "+OK; +QUEUED; +QUEUED; +QUEUED; *3 +OK :1 :1";

#[tokio::test]
async fn a_transaction_runs_once_for_its_id_on_any_proxy_and_through_a_lost_reply() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    relay.inject(Fault::CutReply, "order-1");

    for proxy in [(); 2].map(|()| Sidecar::start(&relay.url(), PATIENT)) {
        assert_eq!(proxy.client().ask(ORDER), DONE);
        let other = proxy.client().ask("MULTI; REDONCE.ONCE order-1; DECR {o}n; EXEC");
        assert!(other.contains("-NOTEXECUTED idempotency key reused"), "{other}");
    }
    assert_eq!((server.get("{o}n"), relay.faults()), (1, 1));
}

#[test]
fn a_transaction_whose_id_could_not_hold_is_refused_whole() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    for (commands, cause) in [
        ("WATCH n; MULTI; REDONCE.ONCE a; INCR n; EXEC", "can't WATCH or SELECT"),
        ("MULTI; REDONCE.ONCE a; INCR n; SELECT 1; EXEC", "can't WATCH or SELECT"),
        ("MULTI; REDONCE.ONCE a; REDONCE.ONCE b; INCR n; EXEC", "only one id"),
        ("MULTI; REDONCE.ONCE ; INCR n; EXEC", "empty"),
        ("MULTI; REDONCE.ONCE a INCR n; INCR n; EXEC", "-EXECABORT"),
    ] {
        let replies = proxy.client().ask(commands);
        assert!(replies.contains(cause), "{commands}: {replies}");
    }
    assert_eq!(server.calls("incr"), 0);
}

#[tokio::test]
async fn items_are_deducted_all_or_not_at_all_under_ids_that_the_library_shares() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();
    server.run("MSET b 5 a 2 padded 007 huge 9223372036854775808");

    for (arguments, reply) in [
        ("1 b 2 a 1", "*3 :1 :3 :1"),
        ("1 a 1 b 2", "*3 :1 :1 :3"),
        ("2 b 1 a 1 a 1", "*4 :0 :3 :1 :1"),
        ("3 b 1 none 1", "*3 :0 :3 :0"),
        ("4 b 1", "*2 :1 :2"),
        ("5 b 1 padded 1", "-ERR value is not an integer"),
        ("6 b 1 huge 1", "-ERR value is not an integer"),
        ("1 b 1", "-NOTEXECUTED idempotency key reused"),
        ("7 b 0", "-ERR the amount must be positive"),
        ("7 b 9223372036854775807 b 1", "-ERR the amounts of one key overflow"),
        ("7 b one", "-ERR value is not an integer"),
        ("7 b 1 a", "-ERR wrong number of arguments"),
        ("7", "-ERR wrong number of arguments"),
    ] {
        let got = client.ask(&format!("REDONCE.DEDUCT {arguments}"));
        assert!(got.starts_with(reply), "{arguments}: {got}");
    }

    let library = Client::connect(server.url()).await.unwrap();
    assert_eq!(
        library.deduct_all(&[("b", 2), ("a", 1)], "1").await.unwrap(),
        Deductions::Deducted { remaining: vec![3, 1] }
    );
    assert_eq!(library.deduct("b", 1, "4").await.unwrap(), Deduction::Deducted { remaining: 2 });
    assert!(library.deduct_all(&[("", 1); 0], "8").await.is_err());
    assert_eq!((server.get("a"), server.get("b")), (1, 2));
}

#[test]
fn in_a_cluster_the_keys_of_one_id_share_a_slot() {
    let cluster = Cluster::start(3, 0);
    let proxy = Sidecar::start(&cluster.url(), PATIENT);
    let mut client = proxy.client();

    assert_eq!([client.ask(ORDER), client.ask(ORDER)], [DONE; 2]);
    assert!(client.ask("REDONCE.DEDUCT 2 {o}n 1 other 1").contains("CROSSSLOT"));
    assert_eq!(client.ask("SET {o}m 4; REDONCE.DEDUCT 2 {o}n 1 {o}m 1"), "+OK; *3 :1 :0 :3");
}
