//! Settings that are one of a few names.

/// A name that is not one of a setting's choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("use one of: {0}")]
pub struct UnknownName(#[doc(hidden)] pub &'static str);

/// Gives an enum `FromStr` and `Display`, by its variants' names in a file.
#[doc(hidden)]
#[macro_export]
macro_rules! names {
    ($type:ty: $first:ident = $first_name:literal $(, $variant:ident = $name:literal)*) => {
        impl std::str::FromStr for $type {
            type Err = $crate::choice::UnknownName;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                match name {
                    $first_name => Ok(Self::$first),
                    $($name => Ok(Self::$variant),)*
                    _ => Err($crate::choice::UnknownName(concat!($first_name $(, ", ", $name)*))),
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    Self::$first => $first_name,
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}
