//! Metadata as a serde data format.

use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde::forward_to_deserialize_any;

use super::{Array, Metadata, Value};

/// An error that learns its key on the way out.
#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{0}")]
    Value(String),
    #[error("the key {0:?} is missing")]
    Missing(&'static str),
    #[error("{0}")]
    Named(String),
}

impl Error {
    pub(super) fn at(self, key: &str) -> Self {
        match self {
            Self::Value(reason) => Self::Named(format!("{key:?}: {reason}")),
            named => named,
        }
    }
}

impl de::Error for Error {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::Value(message.to_string())
    }

    fn missing_field(field: &'static str) -> Self {
        Self::Missing(field)
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::Config(error.to_string())
    }
}

macro_rules! numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.0 {
                Value::Array(array) => List(array).repeated(visitor),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

/// One value. The wrapper keeps serde's traits out of `Value`'s public API.
pub(super) struct Single<'de>(pub &'de Value);

impl<'de> Deserializer<'de> for Single<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::U8(x) => visitor.visit_u8(*x),
            Value::I8(x) => visitor.visit_i8(*x),
            Value::U16(x) => visitor.visit_u16(*x),
            Value::I16(x) => visitor.visit_i16(*x),
            Value::U32(x) => visitor.visit_u32(*x),
            Value::I32(x) => visitor.visit_i32(*x),
            Value::U64(x) => visitor.visit_u64(*x),
            Value::I64(x) => visitor.visit_i64(*x),
            Value::F32(x) => visitor.visit_f32(*x),
            Value::F64(x) => visitor.visit_f64(*x),
            Value::Bool(x) => visitor.visit_bool(*x),
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(array) => List(array).deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::String(name) => visitor.visit_enum(BorrowedStrDeserializer::new(name)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    numbers! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_f64
    }

    forward_to_deserialize_any! {
        bool char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct
        identifier
    }
}

#[derive(Clone, Copy)]
struct List<'de>(&'de Array);

/// Evaluates `$body` with `$values` bound to a list of scalars, and otherwise `$rest`.
macro_rules! with_scalars {
    ($array:expr, $values:ident => $body:expr, $($rest:tt)*) => {
        with_scalars!(@ [U8 I8 U16 I16 U32 I32 U64 I64 F32 F64 Bool] $array, $values, $body, $($rest)*)
    };
    (@ [$($variant:ident)*] $array:expr, $values:ident, $body:expr, $($rest:tt)*) => {
        match $array {
            $(Array::$variant($values) => $body,)*
            $($rest)*
        }
    };
}

impl<'de> List<'de> {
    /// The one number that the list repeats.
    fn repeated<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let single = with_scalars!(self.0,
            values => values.first().filter(|x| values.iter().all(|y| y == *x)).map(|x| Value::from(*x)),
            _ => None,
        );
        match single {
            Some(Value::F32(x)) => visitor.visit_f32(x),
            Some(Value::F64(x)) => visitor.visit_f64(x),
            Some(Value::U64(x)) => visitor.visit_u64(x),
            Some(whole) => visitor.visit_i64(de::Deserialize::deserialize(Single(&whole))?),
            None => Err(Error::Value(format!("expected one number, found {}", self.0))),
        }
    }
}

impl<'de> Deserializer<'de> for List<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        with_scalars!(self.0,
            values => SeqDeserializer::new(values.iter().copied()).deserialize_any(visitor),
            Array::String(texts) => {
                let texts = texts.iter().map(|text| BorrowedStrDeserializer::new(text));
                SeqDeserializer::new(texts).deserialize_any(visitor)
            }
            Array::Array(lists) => {
                SeqDeserializer::new(lists.iter().map(List)).deserialize_any(visitor)
            }
        )
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for List<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The keys below some prefixes, of which the earlier win.
pub(super) struct Section<'de> {
    metadata: &'de Metadata,
    prefixes: Vec<String>,
    /// Stands in for a `vocab_size` key, which most files leave out.
    vocab_size: Option<usize>,
}

enum Entry<'de> {
    Value(&'de str, &'de Value),
    Count(usize),
    Section(Section<'de>),
}

impl<'de> Section<'de> {
    pub fn root(metadata: &'de Metadata, vocab_size: Option<usize>) -> crate::Result<Self> {
        let architecture = metadata.get::<&str>("general.architecture")?;
        let prefixes = architecture.map(|name| format!("{name}.")).into_iter();
        Ok(Self { metadata, prefixes: prefixes.chain([String::new()]).collect(), vocab_size })
    }

    /// Yields the name below the prefix, the whole key and the value.
    fn entries(&self) -> impl Iterator<Item = (&'de str, &'de str, &'de Value)> {
        self.prefixes.iter().flat_map(|prefix| {
            let below = move |(key, value): (&'de str, _)| {
                Some((key.strip_prefix(prefix.as_str())?, key, value))
            };
            self.metadata.iter().filter_map(below)
        })
    }

    fn field(&self, field: &str) -> Option<Entry<'de>> {
        let spelled = |name: &str| {
            let same = |(a, b)| a == b || (a, b) == (b'.', b'_');
            name.len() == field.len() && name.bytes().zip(field.bytes()).all(same)
        };
        if let Some((_, key, value)) = self.entries().find(|(name, ..)| spelled(name)) {
            return Some(Entry::Value(key, value));
        }
        if field == "vocab_size" {
            return self.vocab_size.map(Entry::Count);
        }
        let prefixes = self.prefixes.iter().map(|prefix| format!("{prefix}{field}.")).collect();
        let inner = Self { metadata: self.metadata, prefixes, vocab_size: None };
        let exists = inner.entries().next().is_some();
        exists.then_some(Entry::Section(inner))
    }

    fn visit<V: Visitor<'de>>(
        &self,
        entries: Vec<(&'de str, Entry<'de>)>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let fields = Fields { entries: entries.into_iter(), pending: None };
        visitor.visit_map(fields).map_err(|error| match error {
            Error::Missing(field) => {
                let is_whole = field.starts_with("general.") || field.starts_with("tokenizer.");
                let prefix = if is_whole { "" } else { &self.prefixes[0] };
                let key = format!("{prefix}{}", field.strip_prefix(prefix).unwrap_or(field));
                Error::Named(format!("the key {key:?} is missing"))
            }
            other => other,
        })
    }
}

impl<'de> Deserializer<'de> for Section<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut entries = indexmap::IndexMap::new();
        for (name, key, value) in self.entries() {
            entries.entry(name).or_insert(Entry::Value(key, value));
        }
        if let Some(count) = self.vocab_size {
            entries.entry("vocab_size").or_insert(Entry::Count(count));
        }
        self.visit(entries.into_iter().collect(), visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let found = fields.iter().filter_map(|&field| Some((field, self.field(field)?)));
        self.visit(found.collect(), visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

struct Fields<'de> {
    entries: std::vec::IntoIter<(&'de str, Entry<'de>)>,
    pending: Option<Entry<'de>>,
}

impl<'de> MapAccess<'de> for Fields<'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let Some((name, entry)) = self.entries.next() else { return Ok(None) };
        self.pending = Some(entry);
        seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        match self.pending.take().expect("serde asks for a key before its value") {
            Entry::Value(key, value) => seed.deserialize(Single(value)).map_err(|e| e.at(key)),
            Entry::Count(count) => seed.deserialize(Count(count as u64)),
            Entry::Section(section) => seed.deserialize(section),
        }
    }
}

struct Count(u64);

impl<'de> Deserializer<'de> for Count {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(self.0)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}
