//! Code written for redis-rs works with only its constructor changed.

use redis::{AsyncCommands, AsyncTypedCommands, RedisResult, Script, aio::ConnectionLike};
use redonce_testkit::Server;

async fn application(
    mut conn: impl ConnectionLike + Clone + Send + Sync + 'static,
) -> RedisResult<String> {
    redis::cmd("FLUSHALL").exec_async(&mut conn).await?;
    AsyncTypedCommands::set_ex(&mut conn, "greeting", "hello", 60).await?;
    let greeting = AsyncTypedCommands::get(&mut conn, "greeting").await?;

    let mut pipe = redis::pipe();
    for n in 0..3000 {
        pipe.set(format!("item:{n}"), n).ignore();
    }
    let (item,): (i64,) = pipe.get("item:2999").query_async(&mut conn).await?;
    let (count, ttl): (i64, bool) =
        redis::pipe().atomic().incr("hits", 2).expire("hits", 60).query_async(&mut conn).await?;

    let (double, halve) = (Script::new("return ARGV[1] * 2"), Script::new("return ARGV[1] / 2"));
    let doubled: i64 = double.arg(21).invoke_async(&mut conn).await?;
    let mut scripted = redis::pipe();
    scripted
        .load_script(&halve)
        .ignore()
        .invoke_script(&halve.arg(8))
        .invoke_script(&double.arg(8));
    let both: (i64, i64) = scripted.query_async(&mut conn).await?;

    let mut scanned = std::collections::BTreeSet::new();
    let mut keys = AsyncCommands::scan_match::<_, String>(&mut conn, "item:*").await?;
    while let Some(key) = keys.next_item().await {
        scanned.insert(key?);
    }
    drop(keys);

    let mut other = conn.clone();
    tokio::spawn(async move { AsyncTypedCommands::rpush(&mut other, "jobs", "one").await })
        .await
        .unwrap()?;
    let job = AsyncTypedCommands::blpop(&mut conn, "jobs", 1.0).await?;
    let partly: Vec<RedisResult<i64>> = redis::pipe()
        .ignore_errors()
        .incr("greeting", 1)
        .incr("hits", 1)
        .query_async(&mut conn)
        .await?;
    let nothing: Vec<i64> = redis::pipe().atomic().query_async(&mut conn).await?;
    Ok(format!(
        "{greeting:?} {item} {count} {ttl} {doubled} {both:?} {} {job:?} {partly:?} {nothing:?}",
        scanned.len()
    ))
}

#[tokio::test]
async fn an_application_gets_the_same_results_as_from_a_connection_manager() {
    let server = Server::start();
    for protocol in ["resp2", "resp3"] {
        let url = format!("{}?protocol={protocol}", server.url());
        let manager = redis::Client::open(&*url).unwrap().get_connection_manager().await.unwrap();
        let theirs = application(manager).await.unwrap();
        assert!(theirs.starts_with(r#"Some("hello") 2999 2 true 42 (4, 16) 3000 "#), "{theirs}");
        assert_eq!(
            application(redonce::Client::connect(&url).await.unwrap()).await.unwrap(),
            theirs
        );
    }
}
