use serde::{Serialize, de::DeserializeOwned};

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Turns a cache's values into bytes and back.
pub trait Codec<T>: Send + Sync + 'static {
    /// The bytes to store.
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError>;

    /// The value again. An error makes the entry a miss, so a type may change between releases.
    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError>;
}

/// The default codec.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        Ok(serde_json::to_vec(value)?)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        Ok(serde_json::from_slice(bytes)?)
    }
}
