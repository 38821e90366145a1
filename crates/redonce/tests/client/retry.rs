//! The general retry, in paused time.

use std::time::Duration;

use redonce::{Backoff, Retry};
use tokio::time::Instant;

use crate::support::ms;

/// The times at which an operation that fails with each of `errors` in turn is started.
async fn starts(retry: Retry<'_, u64>, errors: &[u64]) -> (Result<(), u64>, Vec<u128>) {
    let (began, mut errors, mut starts) = (Instant::now(), errors.iter(), Vec::new());
    let attempt = || {
        starts.push(began.elapsed().as_millis());
        std::future::ready(errors.next().map_or(Ok(()), |&error| Err(error)))
    };
    (retry.run(attempt).await, starts)
}

fn doubling<'a>() -> Retry<'a, u64> {
    Retry::new(Backoff::exponential(ms(100)))
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_until_success_or_its_last_retry() {
    assert_eq!(starts(doubling(), &[1, 2]).await, (Ok(()), vec![0, 100, 300]));
    assert_eq!(starts(doubling(), &[1, 2, 3, 4, 5]).await, (Err(4), vec![0, 100, 300, 700]));
    assert_eq!(starts(doubling().max_retries(0), &[1]).await, (Err(1), vec![0]));
}

#[tokio::test(start_paused = true)]
async fn it_stops_at_an_error_that_the_predicate_rejects() {
    assert_eq!(
        starts(doubling().when(|&status| status >= 500), &[503, 404, 503]).await,
        (Err(404), vec![0, 100])
    );
}

#[tokio::test(start_paused = true)]
async fn it_does_not_sleep_past_its_deadline() {
    assert_eq!(
        starts(doubling().deadline(ms(500)), &[1, 2, 3, 4]).await,
        (Err(3), vec![0, 100, 300])
    );
}

#[tokio::test(start_paused = true)]
async fn a_hint_lengthens_the_wait_and_one_beyond_the_deadline_ends_it() {
    let hinted = || doubling().hint(|&millis| Some(ms(millis))).deadline(ms(9000));
    assert_eq!(starts(hinted(), &[2000, 1]).await, (Ok(()), vec![0, 2000, 2200]));
    assert_eq!(starts(hinted(), &[u64::MAX]).await, (Err(u64::MAX), vec![0]));
}

#[test]
fn the_blocking_form_needs_no_runtime() {
    let mut results = [Err("busy"), Err("busy"), Ok(7)].into_iter();
    assert_eq!(
        Retry::new(Backoff::constant(Duration::ZERO)).run_blocking(|| results.next().unwrap()),
        Ok(7)
    );
}

#[tokio::test(start_paused = true)]
async fn a_backoff_plugs_into_backon() {
    use backon::Retryable;
    let began = Instant::now();
    let result = (|| async { Err::<(), _>("down") }).retry(Backoff::linear(ms(10)).take(3)).await;
    assert_eq!((result, began.elapsed()), (Err("down"), ms(60)));
}
