//! Stock deduction by request id.

use redis::{ErrorKind, RedisResult};

use crate::{client::Client, error::refusal, value::value};

/// The answer to [`Client::deduct`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Deduction {
    /// The amount was taken.
    Deducted {
        /// What was left just afterwards.
        remaining: i64,
    },
    /// There was too little, and nothing was taken.
    Insufficient {
        /// What there was.
        available: i64,
    },
}

impl Client {
    /// Takes `amount` from the counter at `key`, once for `request_id`, and never below zero.
    ///
    /// A repeated id gets its first answer, even if that was `Insufficient` and the stock has been
    /// refilled since. A missing key counts as zero. An amount that is not positive is refused.
    ///
    /// ```no_run
    /// # async fn example(client: redonce::Client) -> redis::RedisResult<()> {
    /// match client.deduct("stock:42", 2, "order-1001").await? {
    ///     redonce::Deduction::Deducted { remaining } => println!("{remaining} left"),
    ///     redonce::Deduction::Insufficient { .. } => println!("sold out"),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn deduct(
        &self,
        key: impl AsRef<[u8]>,
        amount: i64,
        request_id: impl AsRef<str>,
    ) -> RedisResult<Deduction> {
        if amount <= 0 {
            return Err(refusal(
                ErrorKind::Client,
                format!("refused: the amount must be positive, not {amount}"),
            ));
        }
        // The script's SHA-1 is part of each record's fingerprint, so its text can't change.
        let (once, amount) = (self.idempotent(request_id), amount.to_string());
        let reply = once
            .run_script(include_str!("stock.lua"), &[key.as_ref()], &[amount.as_bytes()])
            .await?;
        Ok(match redis::from_redis_value(value(&reply)?)? {
            (true, remaining) => Deduction::Deducted { remaining },
            (false, available) => Deduction::Insufficient { available },
        })
    }
}
