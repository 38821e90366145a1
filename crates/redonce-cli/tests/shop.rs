//! The Spring Boot shop's flash sale, on each topology, with 2% of its replies cut. Run
//! `scripts/test-spring`.

use std::process::{Child, Command, Stdio};

use redonce_testkit::{Cluster, Fault, Member, Relay, Sentinels, Server, eventually};

const JAR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../spring/shop/target/shop-app.jar");
const STOCK: &str = "{sale}:stock";

#[derive(Debug, PartialEq)]
struct Sale {
    confirmed: u32,
    unknown: u32,
    repeats: u32,
}

const FLAWLESS: Sale = Sale { confirmed: 10_000, unknown: 0, repeats: 0 };

/// A running shop, which ends with the test.
struct Shop(Child);

impl Shop {
    /// Spaces separate the properties, and `~` stands for `spring.data.redis`.
    fn start(properties: &str) -> Self {
        let properties = properties.replace('~', "spring.data.redis");
        let mut java = Command::new("java");
        java.args(["-XX:TieredStopAtLevel=1", "-jar", JAR])
            .args(properties.split_whitespace().map(|property| format!("--{property}")))
            .env("REDONCE_PROGRAM", env!("CARGO_BIN_EXE_redonce"));
        Self(java.stdout(Stdio::piped()).spawn().expect("Java is missing: run scripts/test-spring"))
    }

    /// The sale in the last row of its table.
    fn sale(mut self) -> Sale {
        let said = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success(), "{said}");
        let row = said.lines().rfind(|line| line.starts_with("shop") || line.starts_with("with "));
        let mut numbers = row.unwrap().split_whitespace().filter_map(|word| word.parse().ok());
        let mut next = || numbers.next().unwrap();
        Sale { confirmed: next(), unknown: next(), repeats: next() }
    }

    /// Waits until the sale has begun on `server`, and under `left` items are left.
    async fn sells_below(&mut self, server: &Server, left: i64) {
        let is_below = || server.try_query(&format!("GET {STOCK}")).is_ok_and(|it: i64| it < left);
        // A JVM can take longer to start than `eventually` waits.
        while !is_below() {
            assert!(self.0.try_wait().unwrap().is_none(), "the shop has ended");
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn cut_replies(relay: &Relay) {
    relay.inject_randomly(&[Fault::CutReply], "order-", 0.02, 1);
}

fn cuts(members: &[Member]) -> usize {
    members.iter().map(|member| member.relay.faults()).sum()
}

fn on_one_server(properties: &str) -> Sale {
    let server = Server::start();
    let relay = Relay::start(&server).unwrap();
    cut_replies(&relay);
    let sale = Shop::start(&format!("~.port={} {properties}", relay.addr().port())).sale();
    assert!(relay.faults() >= 5, "{}", relay.faults());
    sale
}

#[test]
fn lettuce_repeats_orders_without_the_starter_and_none_with_it() {
    assert!(on_one_server("redonce.enabled=false").repeats > 0);
    assert_eq!(on_one_server(""), FLAWLESS);
}

#[test]
fn jedis_leaves_orders_unknown_without_the_starter_and_none_with_it() {
    assert!(on_one_server("~.client-type=jedis redonce.enabled=false").unknown > 0);
    assert_eq!(on_one_server("~.client-type=jedis ~.timeout=60s"), FLAWLESS);
}

#[test]
fn the_demo_brings_its_own_server_and_faults() {
    assert_eq!(Shop::start("").sale(), FLAWLESS);
}

#[tokio::test]
async fn no_order_is_repeated_or_unknown_through_a_sentinel_failover() {
    for driver in ["", "~.client-type=jedis ~.timeout=60s"] {
        let sentinels = Sentinels::start_with_password(Some("watch"));
        let [primary, replica] = sentinels.members() else { unreachable!() };
        [primary, replica].into_iter().for_each(|member| cut_replies(&member.relay));
        let nodes = sentinels.nodes().join(",");
        let mut shop = Shop::start(&format!(
            "~.sentinel.master=main ~.sentinel.nodes={nodes} ~.sentinel.password=watch {driver}"
        ));

        shop.sells_below(&replica.server, 9000).await;
        // Each cut brings a new ledger. One that dies unreplicated leaves its writes unknown.
        primary.relay.heal();
        shop.sells_below(&replica.server, replica.server.get(STOCK) - 500).await;
        primary.server.kill();
        let left = replica.server.get(STOCK);

        assert_eq!(shop.sale(), FLAWLESS, "{driver}");
        assert!(replica.is_primary() && replica.server.get(STOCK) < left);
        assert!(cuts(sentinels.members()) >= 5);
    }
}

#[tokio::test]
async fn no_order_is_repeated_or_unknown_while_its_slot_moves() {
    for driver in ["", "~.client-type=jedis ~.timeout=60s"] {
        let cluster = Cluster::start(3, 0);
        cluster.members().iter().for_each(|member| cut_replies(&member.relay));
        let mut shop =
            Shop::start(&format!("~.cluster.nodes={} {driver}", cluster.nodes().join(",")));

        shop.sells_below(cluster.server_of(STOCK), 9900).await;
        cluster.move_slot(cluster.slot(STOCK));
        let left = cluster.server_of(STOCK).get(STOCK);
        eventually("it sells on", || cluster.server_of(STOCK).get(STOCK) < left).await;
        cluster.move_slot(cluster.slot(STOCK));

        assert_eq!(shop.sale(), FLAWLESS, "{driver}");
        assert!(cuts(cluster.members()) >= 5 && cluster.server_of(STOCK).get(STOCK) == 0);
    }
}
