//! The arguments and the reply of `REDONCE.DEDUCT`.

use bytes::Bytes;
use redonce_engine::stock::{Deductions, Order};

use crate::protocol::{
    Denial,
    frame::{self, rejection},
};

/// The id and the items.
pub(super) fn parse<'a>(args: &[&'a [u8]]) -> Result<(&'a [u8], Order<'a>), Denial> {
    let Some((id, (pairs @ [_, ..], []))) = args.split_first().map(|it| (it.0, it.1.as_chunks()))
    else {
        return Err(rejection(frame::wrong_arity_text("redonce.deduct")));
    };
    let items: Result<Vec<_>, Denial> =
        pairs.iter().map(|&[key, amount]| Ok((key, frame::require_number(amount)?))).collect();
    Ok((id, Order::new(items?).map_err(|problem| rejection(format_args!("ERR {problem}")))?))
}

/// 1 or 0, and then each item's stock. The server's error passes as it is.
pub(super) fn reply(order: &Order<'_>, reply: Bytes) -> Bytes {
    let (deducted, stocks) = match order.answer(&reply) {
        Ok(Deductions::Deducted { remaining }) => (1, remaining),
        Ok(Deductions::Insufficient { available }) => (0, available),
        Err(_) if reply.starts_with(b"-") => return reply,
        Err(_) => return frame::error(frame::NOT_A_NUMBER),
    };
    frame::array(&[deducted].into_iter().chain(stocks).map(frame::integer).collect::<Vec<_>>())
}
