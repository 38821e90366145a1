//! A listener's own password.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, de::Error};
use subtle::ConstantTimeEq;

#[derive(Clone)]
pub(super) struct Password(Arc<str>);

impl Password {
    /// The time that it takes does not show how much of `given` is right.
    pub(super) fn is(&self, given: &str) -> bool {
        self.0.as_bytes().ct_eq(given.as_bytes()).into()
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

impl<'de> Deserialize<'de> for Password {
    /// Not serde's own error, which would quote the value.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = String::deserialize(from).ok().filter(|text| !text.is_empty());
        text.map(|text| Self(text.into()))
            .ok_or_else(|| Error::custom("write a listener's password in quotes, and not empty"))
    }
}
