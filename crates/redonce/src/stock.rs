//! Stock deduction by request id.

use std::collections::BTreeMap;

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

/// The answer to [`Client::deduct_all`]. Its numbers are in the order of the items.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Deductions {
    /// Every amount was taken.
    Deducted {
        /// What was left of each item just afterwards.
        remaining: Vec<i64>,
    },
    /// There was too little of at least one item, and nothing was taken.
    Insufficient {
        /// What there was of each item.
        available: Vec<i64>,
    },
}

/// The script that takes the amounts of some items.
pub struct Order<'a> {
    keys: Vec<&'a [u8]>,
    /// Each key once, and sorted, so that a repeat may name the items in another order.
    totals: BTreeMap<&'a [u8], i64>,
}

impl<'a> Order<'a> {
    /// The error says what is wrong with the items.
    pub fn new(items: impl IntoIterator<Item = (&'a [u8], i64)>) -> Result<Self, String> {
        let mut order = Self { keys: Vec::new(), totals: BTreeMap::new() };
        for (key, amount) in items {
            if amount <= 0 {
                return Err(format!("the amount must be positive, not {amount}"));
            }
            let total = order.totals.entry(key).or_default();
            *total = total.checked_add(amount).ok_or("the amounts of one key overflow")?;
            order.keys.push(key);
        }
        if order.keys.is_empty() { Err("there is no item to deduct".into()) } else { Ok(order) }
    }

    /// A script's SHA-1 is part of each record's fingerprint, so neither text can change.
    pub(crate) fn source(&self) -> &'static str {
        match self.totals.len() {
            1 => include_str!("stock.lua"),
            _ => include_str!("stocks.lua"),
        }
    }

    /// The words of its `EVAL`.
    pub(crate) fn words(&self) -> Vec<Vec<u8>> {
        let head = ["EVAL", self.source(), &self.totals.len().to_string()].map(Vec::from);
        let keys = self.totals.keys().map(|key| key.to_vec());
        let amounts = self.totals.values().map(|amount| amount.to_string().into());
        head.into_iter().chain(keys).chain(amounts).collect()
    }

    /// Reads the script's reply. The error is the server's.
    pub fn answer(&self, reply: &[u8]) -> RedisResult<Deductions> {
        let mut numbers = redis::from_redis_value::<Vec<i64>>(value(reply)?)?.into_iter();
        let deducted = numbers.next() == Some(1);
        let stocks: BTreeMap<_, _> = self.totals.keys().zip(numbers).collect();
        let stocks = self.keys.iter().filter_map(|key| stocks.get(key).copied()).collect();
        Ok(match deducted {
            true => Deductions::Deducted { remaining: stocks },
            false => Deductions::Insufficient { available: stocks },
        })
    }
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
        let only = |stocks: Vec<i64>| stocks.first().copied().unwrap_or_default();
        Ok(match self.deduct_all(&[(key.as_ref(), amount)], request_id).await? {
            Deductions::Deducted { remaining } => {
                Deduction::Deducted { remaining: only(remaining) }
            }
            Deductions::Insufficient { available } => {
                Deduction::Insufficient { available: only(available) }
            }
        })
    }

    /// [`deduct`](Self::deduct) for several items, each a key and an amount: all are taken, or none.
    ///
    /// The amounts of a key that stands twice add up, and a repeat may list the items in another
    /// order. In a cluster the keys must be in one slot.
    ///
    /// ```no_run
    /// # async fn example(client: redonce::Client) -> redis::RedisResult<()> {
    /// let basket = [("stock:42", 2), ("stock:7", 1)];
    /// if let redonce::Deductions::Insufficient { available } =
    ///     client.deduct_all(&basket, "order-1001").await?
    /// {
    ///     println!("there are only {available:?}");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn deduct_all(
        &self,
        items: &[(impl AsRef<[u8]>, i64)],
        request_id: impl AsRef<str>,
    ) -> RedisResult<Deductions> {
        let order = Order::new(items.iter().map(|(key, amount)| (key.as_ref(), *amount)))
            .map_err(|problem| refusal(ErrorKind::Client, format!("refused: {problem}")))?;
        let words = self.words_of(&order);
        let words: Vec<_> = words.iter().map(Vec::as_slice).collect();
        order.answer(&self.idempotent(request_id).run(&words).await?)
    }

    /// The command that runs `order` on this client.
    pub(crate) fn words_of(&self, order: &Order<'_>) -> Vec<Vec<u8>> {
        self.pool.scripts.trust(order.source());
        order.words()
    }
}
