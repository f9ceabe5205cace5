//! The data that templates work on.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

/// A Go value. Cloning is cheap.
#[derive(Debug, Clone, Default)]
pub enum Value {
    #[default]
    Nil,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Like a Go string, not necessarily UTF-8.
    Str(Arc<[u8]>),
    List(Arc<List>),
    Map(Arc<Map>),
    Object(Arc<dyn Object>),
}

#[derive(Debug)]
pub struct List {
    pub items: Vec<Value>,
    extent: Extent,
}

#[derive(Debug)]
pub struct Map {
    pub entries: BTreeMap<String, Value>,
    /// What `index` gives for an absent key: the zero value of the element type.
    pub zero: Value,
    extent: Extent,
}

/// How large a value is when printed. Kept in each container, since shared parts make a walk exponential.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extent {
    pub bytes: usize,
    pub depth: usize,
}

impl Extent {
    fn around<'a>(values: impl Iterator<Item = &'a Value>) -> Self {
        values.map(Value::extent).fold(Self { bytes: 2, depth: 1 }, |sum, part| Self {
            bytes: sum.bytes.saturating_add(part.bytes).saturating_add(size_of::<Value>()),
            depth: sum.depth.max(part.depth + 1),
        })
    }
}

/// A Go struct: fields and methods.
pub trait Object: Debug + Send + Sync {
    fn type_name(&self) -> &'static str;

    /// A field, or a method that takes no arguments.
    fn field(&self, name: &str) -> Option<Value>;

    /// A method that takes arguments.
    fn method(&self, _name: &str, _args: &[Value]) -> Option<Result<Value, String>> {
        None
    }

    /// The fields that printing the whole struct shows, in order.
    fn printed_fields(&self) -> Vec<Value>;
}

impl Value {
    pub fn bytes(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self::Str(bytes.into())
    }

    pub fn list<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Self {
        let items: Vec<Value> = items.into_iter().map(Into::into).collect();
        Self::List(Arc::new(List { extent: Extent::around(items.iter()), items }))
    }

    /// A `map[string]any`.
    pub fn map<K: Into<String>>(entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        Self::typed_map(Self::Nil, entries)
    }

    /// A `map[string]string`.
    pub fn string_map<K: Into<String>, V: AsRef<str>>(entries: impl IntoIterator<Item = (K, V)>) -> Self {
        Self::typed_map("".into(), entries.into_iter().map(|(key, value)| (key, value.as_ref().into())))
    }

    /// A map whose absent keys index to `zero`.
    pub fn typed_map<K: Into<String>>(zero: Value, entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        let entries: BTreeMap<String, Value> = entries.into_iter().map(|(key, value)| (key.into(), value)).collect();
        let mut extent = Extent::around(entries.values());
        extent.bytes = entries.keys().fold(extent.bytes, |sum, key| sum.saturating_add(key.len()));
        Self::Map(Arc::new(Map { entries, zero, extent }))
    }

    pub fn object(object: impl Object + 'static) -> Self {
        Self::Object(Arc::new(object))
    }

    /// What `if` makes of it.
    pub fn is_true(&self) -> bool {
        match self {
            Self::Nil => false,
            Self::Bool(value) => *value,
            Self::Int(value) => *value != 0,
            Self::Float(value) => *value != 0.0,
            Self::Str(bytes) => !bytes.is_empty(),
            Self::List(list) => !list.items.is_empty(),
            Self::Map(map) => !map.entries.is_empty(),
            Self::Object(_) => true,
        }
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Nil => "<nil>",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float64",
            Self::Str(_) => "string",
            Self::List(_) => "[]interface {}",
            Self::Map(map) if matches!(map.zero, Self::Str(_)) => "map[string]string",
            Self::Map(_) => "map[string]interface {}",
            Self::Object(object) => object.type_name(),
        }
    }

    /// As Go's `%v` prints it.
    pub fn printed(&self) -> Vec<u8> {
        crate::format::plain(self)
    }

    pub fn as_bytes(&self) -> Result<&[u8], String> {
        match self {
            Self::Str(bytes) => Ok(bytes),
            other => Err(other.expected("a string")),
        }
    }

    pub fn as_str(&self) -> Result<&str, String> {
        std::str::from_utf8(self.as_bytes()?).map_err(|_| "expected text, found bytes that are not UTF-8".to_owned())
    }

    /// A whole float passes too, since Go adapts a literal such as `6.0` to its parameter.
    pub fn as_int(&self) -> Result<i64, String> {
        match self {
            Self::Int(value) => Ok(*value),
            Self::Float(value) if value.fract() == 0.0 && value.abs() < 2f64.powi(63) => Ok(*value as i64),
            other => Err(other.expected("an integer")),
        }
    }

    pub fn as_float(&self) -> Result<f64, String> {
        match self {
            Self::Int(value) => Ok(*value as f64),
            Self::Float(value) => Ok(*value),
            other => Err(other.expected("a number")),
        }
    }

    pub fn as_list(&self) -> Result<&[Value], String> {
        match self {
            Self::List(list) => Ok(&list.items),
            other => Err(other.expected("a list")),
        }
    }

    pub fn as_map(&self) -> Result<&BTreeMap<String, Value>, String> {
        match self {
            Self::Map(map) => Ok(&map.entries),
            other => Err(other.expected("a map")),
        }
    }

    /// Names the type and never the value, which may be a secret.
    fn expected(&self, wanted: &str) -> String {
        format!("expected {wanted}, found {}", self.type_name())
    }

    pub(crate) fn extent(&self) -> Extent {
        match self {
            Self::Str(bytes) => Extent { bytes: bytes.len(), depth: 0 },
            Self::List(list) => list.extent,
            Self::Map(map) => map.extent,
            // Its size is not known, and a function may read its fields.
            Self::Object(_) => Extent { bytes: 1024, depth: 0 },
            _ => Extent { bytes: 8, depth: 0 },
        }
    }
}

/// Checks the number of arguments of a function.
pub fn exactly<const N: usize>(args: &[Value]) -> Result<&[Value; N], String> {
    args.try_into().map_err(|_| format!("takes {N} argument{}, got {}", if N == 1 { "" } else { "s" }, args.len()))
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::bytes(text.as_bytes())
    }
}

impl From<&String> for Value {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::bytes(text.into_bytes())
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}
