//! The blocking client.

use redis::{Commands, ConnectionLike, Script};
use redonce::{Deduction, blocking::Client};
use redonce_testkit::{Fault, Relay, Server};

#[test]
fn commands_pipelines_scripts_and_scans_run_once_with_no_runtime() {
    let server = Server::start();
    let relay = Relay::start(&server).unwrap();
    let mut client = Client::connect(relay.url()).unwrap();

    relay.inject(Fault::CutReply, "one");
    assert_eq!(client.incr::<_, _, i64>("one", 1).unwrap(), 1);
    relay.inject(Fault::CutReply, b"\xa3two");
    assert_eq!(
        redis::pipe().atomic().incr("two", 2).get("one").query::<(i64, i64)>(&mut client).unwrap(),
        (2, 1)
    );
    relay.inject(Fault::CutReply, "three");
    assert_eq!(
        Script::new("return redis.call('incr', KEYS[1])")
            .key("three")
            .invoke::<i64>(&mut client)
            .unwrap(),
        1
    );
    assert_eq!(
        (server.get("one"), server.get("two"), server.get("three"), relay.faults()),
        (1, 2, 1, 3)
    );

    assert_eq!(
        redis::pipe().get("one").ignore().get("two").query::<(i64,)>(&mut client).unwrap(),
        (2,)
    );
    assert_eq!(client.scan_match::<_, String>("t*").unwrap().count(), 2);
    assert_eq!(client.deduct("two", 2, "order").unwrap(), Deduction::Deducted { remaining: 0 });
    assert!(
        client.check_connection() && client.shutdown(crate::support::AGES) && !client.is_open()
    );
}

#[tokio::test]
async fn threads_share_one_connection_and_it_works_inside_a_runtime_too() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let client = Client::connect(relay.url()).unwrap();
    std::thread::scope(|threads| {
        for mut client in std::iter::repeat_n(client.clone(), 8) {
            threads.spawn(move || (0..200).for_each(|_| client.incr("n", 1).unwrap()));
        }
    });
    assert_eq!((server.get("n"), relay.accepted(), client.stats().calls), (1600, 1, 1600));
}
