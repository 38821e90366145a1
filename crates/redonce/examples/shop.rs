//! A shop with three pools, stock deduction by request id, a product cache and `/metrics`.
//!
//! ```text
//! cargo run -p redonce --example shop
//! curl -X PUT  localhost:3000/stock/42 -d 5
//! curl -X POST localhost:3000/orders/order-1 -H 'content-type: application/json' \
//!      -d '{"user": "ann", "product": 42, "amount": 2}'     # repeat it: the stock stays at 3
//! curl localhost:3000/products/42
//! curl localhost:3000/metrics
//! ```
//!
//! It uses the server at `REDIS_URL`, or starts a throwaway one. `PORT` moves it from 3000.

use std::{env, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use redis::{AsyncCommands, RedisError};
use redonce::{BoxError, Cache, Cause, Client, Config, Deduction, Outcome};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
struct Shop {
    stock: Client,
    sessions: Client,
    products: Cache<Product>,
}

#[derive(Serialize, Deserialize)]
struct Product {
    id: u32,
    name: String,
}

#[derive(Deserialize)]
struct Order {
    user: String,
    product: u32,
    amount: i64,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().init();
    // Before the client, which registers its metrics when it is made.
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.005, 0.025, 0.1, 0.5, 1.0])?
        .install_recorder()?;
    let throwaway = env::var_os("REDIS_URL").is_none().then(redonce_testkit::Server::start);
    let url =
        throwaway.as_ref().map_or_else(|| env::var("REDIS_URL"), |server| Ok(server.url()))?;

    let ms = Duration::from_millis;
    let config = Config::builder(url)
        // The checkout keeps going even if a handler blocks this runtime's threads.
        .pool("stock", |pool| pool.command_timeout(ms(200)).pool_timeout(ms(100)).own_runtime(true))
        .pool("cache", |pool| pool.max_retries(1))
        // A visit is not worth waiting for.
        .pool("sessions", |pool| pool.deadline(ms(100)).max_in_flight(256))
        .cache("products", |cache| cache.pool(Some("cache".into())).ttl(ms(60_000)));
    let client = Client::new(config.build()?)?;
    client.warm_up().await?;

    let shop = Shop {
        stock: client.pool("stock")?,
        sessions: client.pool("sessions")?,
        products: client.cache("products")?,
    };
    let routes = Router::new()
        .route("/stock/{product}", put(restock))
        .route("/orders/{request_id}", post(order))
        .route("/products/{product}", get(product))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(shop);
    let listener = tokio::net::TcpListener::bind((
        "127.0.0.1",
        env::var("PORT").map_or(Ok(3000), |port| port.parse())?,
    ))
    .await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, routes)
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    client.shutdown(ms(5000)).await;
    Ok(())
}

async fn restock(State(mut shop): State<Shop>, Path(product): Path<u32>, body: String) -> Response {
    let Ok(count) = body.trim().parse::<u32>() else {
        return (StatusCode::BAD_REQUEST, "send a count\n").into_response();
    };
    let stored = shop.stock.set(format!("stock:{product}"), count).await;
    stored.map_or_else(failed, |()| StatusCode::NO_CONTENT.into_response())
}

async fn order(
    State(mut shop): State<Shop>,
    Path(request_id): Path<String>,
    Json(order): Json<Order>,
) -> Response {
    let _: Result<(), _> =
        shop.sessions.set_ex(format!("last-order:{}", order.user), &request_id, 3600).await;
    match shop.stock.deduct(format!("stock:{}", order.product), order.amount, &request_id).await {
        Ok(Deduction::Deducted { remaining }) => {
            format!("ordered; {remaining} left\n").into_response()
        }
        Ok(Deduction::Insufficient { available }) => {
            (StatusCode::CONFLICT, format!("only {available} left\n")).into_response()
        }
        Err(error) => failed(error),
    }
}

async fn product(State(shop): State<Shop>, Path(id): Path<u32>) -> Response {
    match shop.products.get_or_load(&id.to_string(), move || query_database(id)).await {
        Ok(Some(product)) => Json(product).into_response(),
        Ok(None) => StatusCode::NOT_FOUND.into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
    }
}

/// Stands for a slow database with a hundred products.
async fn query_database(id: u32) -> std::io::Result<Option<Product>> {
    tokio::time::sleep(Duration::from_millis(300)).await;
    Ok((id < 100).then(|| Product { id, name: format!("Product {id}") }))
}

fn failed(error: RedisError) -> Response {
    let (status, advice) = match (Outcome::of(&error), Cause::of(&error)) {
        (_, Some(Cause::KeyReused | Cause::Refused)) => {
            (StatusCode::UNPROCESSABLE_ENTITY, "nothing was changed")
        }
        (Outcome::NotExecuted, _) => {
            (StatusCode::SERVICE_UNAVAILABLE, "nothing was changed; try again")
        }
        (Outcome::Unknown, _) => {
            (StatusCode::GATEWAY_TIMEOUT, "repeat the request to learn its outcome")
        }
        (Outcome::Rejected, _) => (StatusCode::INTERNAL_SERVER_ERROR, "Redis refused it"),
    };
    (status, format!("{advice}: {error}\n")).into_response()
}
