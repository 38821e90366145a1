//! Starts a scan again when its cursor is another server's: see [`crate::cursors`].

use bytes::Bytes;
use redonce_core::{command::Command, resp};

use super::{Call, CommandResult, own_request};
use crate::{cursors::Process, error::CallError};

/// `page`, or the scan's first page if the server that gave it did not give its cursor.
pub(super) async fn check_page(
    call: &mut Call<'_>,
    command: &Command<'_>,
    mut page: Bytes,
) -> CommandResult {
    let (pool, key) = (call.pool, command.keys().next());
    // A cluster's `SCAN` has a cursor of ours, which is checked against the slot map.
    if key.is_none() && pool.router.is_cluster() {
        return Ok(page);
    }
    let at = 1 + usize::from(key.is_some());
    let Some(cursor) = command.args().get(at) else { return Ok(page) };
    let giver = pool.cursors.giver(key, cursor);
    if giver.is_none() && next_cursor(&page).is_none() {
        return Ok(page);
    }

    let slot = key.and_then(|key| pool.router.slot_of_key(key));
    let process = process(call, slot).await?;
    if giver.is_some_and(|giver| giver != process) {
        let mut words = command.args().to_vec();
        words[at] = b"0";
        page = call.inquire(slot, &words).await?;
    }
    // Only now, since a caller whose call fails or is cancelled may try the same cursor again.
    pool.cursors.forget(key, cursor);
    if let Some(cursor) = next_cursor(&page) {
        pool.cursors.give(key, &cursor, process);
    }
    Ok(page)
}

/// The process that serves `slot`. It is asked once, and again after any reconnect.
async fn process(call: &mut Call<'_>, slot: Option<u16>) -> Result<Process, Box<CallError>> {
    let pool = call.pool;
    let address = pool.router.primary_now(slot).and_then(|node| node.server.locator.address());
    let reconnects = pool.env.observer.reconnects();
    if let Some(process) = pool.cursors.process(&address, reconnects) {
        return Ok(process);
    }
    let info = if own_request::may_inquire(call).await? {
        call.inquire(slot, &[b"INFO", b"server"]).await?
    } else {
        Bytes::new()
    };
    let run_id = info.split(u8::is_ascii_whitespace).find(|it| it.starts_with(b"run_id:"));
    Ok(pool.cursors.note_process(address, run_id, reconnects))
}

/// The cursor in a page that is not the last.
pub(super) fn next_cursor(page: &Bytes) -> Option<Bytes> {
    let cursor = resp::elements(page)?.next()?;
    resp::blob(&cursor).filter(|it| *it != b"0").map(|it| cursor.slice_ref(it))
}
