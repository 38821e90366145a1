//! What the fuzz targets share.

use bytes::{Bytes, BytesMut};

/// Feeds `input` to a parser `piece` bytes at a time. Returns the frames that it took, and whether
/// it then refused the rest.
pub fn feed<E>(
    input: &[u8],
    piece: usize,
    mut take: impl FnMut(&mut BytesMut) -> Result<Option<Bytes>, E>,
) -> (Vec<Bytes>, bool) {
    let (mut buffer, mut frames) = (BytesMut::new(), Vec::new());
    for piece in input.chunks(piece) {
        buffer.extend_from_slice(piece);
        while let Some(taken) = take(&mut buffer).transpose() {
            let Ok(frame) = taken else { return (frames, true) };
            frames.push(frame);
        }
    }
    (frames, false)
}
