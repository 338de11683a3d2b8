//! The typed key-value pairs of a GGUF file.

use std::fmt;

use indexmap::IndexMap;
use serde::Deserialize;

use super::deserialize::{Section, Single};
use crate::{Error, Result};

/// Declares [`Value`] and [`Array`] from the fixed-width types that GGUF has.
macro_rules! values {
    ($($variant:ident $type:ty,)*) => {
        /// One metadata value, of the type that the file declares.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($type), "`.")] $variant($type),)*
            /// A list of values of one type.
            Array(Array),
        }

        /// A list of metadata values of one type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("A list of `", stringify!($type), "`.")] $variant(Vec<$type>),)*
            /// A list of lists. llama.cpp cannot read a file that has one.
            Array(Vec<Array>),
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(values: Vec<$type>) -> Self {
                    Self::Array(Array::$variant(values))
                }
            }
        )*

        impl Array {
            /// The number of elements.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(values) => values.len(),)*
                    Self::Array(values) => values.len(),
                }
            }
        }

        /// Strings are quoted with control characters escaped, and long lists are cut short.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => write!(f, "{value:?}"),)*
                    Self::Array(values) => values.fmt(f),
                }
            }
        }

        impl fmt::Display for Array {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                const SHOWN: usize = 8;
                f.write_str("[")?;
                for i in 0..self.len().min(SHOWN) {
                    f.write_str(if i == 0 { "" } else { ", " })?;
                    match self {
                        $(Self::$variant(values) => write!(f, "{:?}", values[i])?,)*
                        Self::Array(values) => values[i].fmt(f)?,
                    }
                }
                if self.len() > SHOWN {
                    write!(f, ", ... {} in all", self.len())?;
                }
                f.write_str("]")
            }
        }
    };
}

values! {
    U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64,
    F32 f32, F64 f64, Bool bool, String String,
}

impl Array {
    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

/// The metadata of a GGUF file, in the file's order.
///
/// ```
/// use ggml_torch::checkpoint::Metadata;
///
/// let mut metadata = Metadata::new();
/// metadata.insert("general.architecture", "llama");
/// metadata.insert("llama.block_count", 30_u64);
///
/// assert_eq!(metadata.require::<usize>("llama.block_count")?, 30);
/// assert_eq!(metadata.get::<&str>("general.name")?, None);
/// assert!(metadata.get::<bool>("llama.block_count").is_err());
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    entries: IndexMap<String, Value>,
}

impl Metadata {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The value of `key` as a `T`, such as `usize`, `f32`, `&str` or `Vec<&str>`.
    ///
    /// A number of any width converts if it fits, and so does a list of one repeated number,
    /// which is how some files state a count for each layer. Anything else is an error that
    /// names the key.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| T::deserialize(Single(value)).map_err(|error| error.at(key).into());
        self.value(key).map(convert).transpose()
    }

    /// As [`get`](Self::get), but a missing key is an error too.
    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::Config(format!("the key {key:?} is missing")))
    }

    /// Fills a struct, as [`Gguf::config`](super::Gguf::config) describes.
    pub fn config<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        Ok(T::deserialize(Section::root(self, None)?)?)
    }

    /// The value of `key` as it is stored.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.entries.get(key)
    }

    /// Sets `key`, and returns the value that it had.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.entries.insert(key.into(), value.into())
    }

    /// Removes `key`, and returns the value that it had.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.entries.shift_remove(key)
    }

    /// The keys and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Sets every key of `other`.
    pub fn merge(&mut self, other: Self) {
        self.entries.extend(other.entries);
    }
}
