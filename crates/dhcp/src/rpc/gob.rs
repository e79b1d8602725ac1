//! As much of Go's gob encoding as the daemon's calls need. A stream describes its own types, so a reader
//! passes over fields that it does not know.

use std::collections::HashMap;
use std::io::{self, Read};

/// The largest configuration, and room for the rest of a call.
const MESSAGE_LIMIT: u64 = (cni::json::SIZE_LIMIT as u64) * 2;
const DEPTH_LIMIT: usize = 16;
/// Far more than any call has. A value takes many times its encoding in memory.
const VALUE_LIMIT: usize = 100_000;

// The IDs of the types that every stream has.
const INT: i64 = 2;
const UINT: i64 = 3;
const BYTES: i64 = 5;
const STRING: i64 = 6;
const FIRST_FREE_ID: i64 = 65;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Int(i64),
    Uint(u64),
    Bytes(Vec<u8>),
    Text(String),
    /// Its items have one type.
    List(Vec<Value>),
    Struct(Vec<(String, Value)>),
}

impl Value {
    pub fn of<const N: usize>(fields: [(&str, Self); N]) -> Self {
        Self::Struct(fields.map(|(name, value)| (name.into(), value)).into())
    }

    /// Go leaves out a field that is zero or empty, so that is what a missing one reads as.
    pub fn get(&self, name: &str) -> &Self {
        let Self::Struct(fields) = self else {
            return &Self::Int(0);
        };
        fields
            .iter()
            .find(|(one, _)| one == name)
            .map_or(&Self::Int(0), |(_, value)| value)
    }

    pub fn int(&self) -> i64 {
        match *self {
            Self::Int(number) => number,
            Self::Uint(number) => number.cast_signed(),
            _ => 0,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
            _ => &[],
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into()
    }

    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            _ => &[],
        }
    }
}

#[derive(Clone)]
enum Type {
    List(i64),
    Struct(Vec<(String, i64)>),
}

fn invalid() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the message is not in Go's gob encoding",
    )
}

fn read_uint(input: &mut impl Read) -> io::Result<u64> {
    let mut first = [0];
    input.read_exact(&mut first)?;
    let [first] = first;
    if first < 0x80 {
        return Ok(first.into());
    }
    let mut bytes = [0; 8];
    let start = bytes
        .len()
        .checked_sub(first.wrapping_neg().into())
        .ok_or_else(invalid)?;
    input.read_exact(bytes.split_at_mut(start).1)?;
    Ok(u64::from_be_bytes(bytes))
}

fn read_int(input: &mut impl Read) -> io::Result<i64> {
    let bits = read_uint(input)?;
    Ok((bits >> 1).cast_signed() ^ -((bits & 1).cast_signed()))
}

fn read_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let (length, mut bytes) = (read_uint(input)?, Vec::new());
    input
        .take(length.min(MESSAGE_LIMIT))
        .read_to_end(&mut bytes)?;
    (bytes.len() as u64 == length)
        .then_some(bytes)
        .ok_or_else(invalid)
}

pub struct Decoder {
    types: HashMap<i64, Type>,
    values_left: usize,
}

/// The type of a type's definition.
const DEFINITION: i64 = 16;

impl Default for Decoder {
    fn default() -> Self {
        let of = |fields: &[(&str, i64)]| {
            Type::Struct(fields.iter().map(|&(name, id)| (name.into(), id)).collect())
        };
        let types = [
            (
                DEFINITION,
                of(&[("ArrayT", 17), ("SliceT", 19), ("StructT", 20)]),
            ),
            (18, of(&[("Name", STRING), ("Id", INT)])),
            (19, of(&[("CommonType", 18), ("Elem", INT)])),
            (20, of(&[("CommonType", 18), ("Field", 22)])),
            (22, Type::List(18)),
        ];
        Self {
            types: types.into(),
            values_left: VALUE_LIMIT,
        }
    }
}

impl Decoder {
    /// The stream's next struct.
    pub fn read(&mut self, input: &mut impl Read) -> io::Result<Value> {
        self.values_left = VALUE_LIMIT;
        loop {
            let message = read_bytes(input)?;
            let message = &mut message.as_slice();
            let id = read_int(message)?;
            if id >= 0 {
                return self.value(id, message, 0);
            }
            let definition = self.value(DEFINITION, message, 0)?;
            let fields = definition.get("StructT").get("Field").items().iter();
            let defined = match definition.get("SliceT").get("Elem").int() {
                0 => Type::Struct(
                    fields
                        .map(|one| (one.get("Name").text(), one.get("Id").int()))
                        .collect(),
                ),
                item => Type::List(item),
            };
            self.types.insert(id.wrapping_neg(), defined);
        }
    }

    fn value(&mut self, id: i64, input: &mut &[u8], depth: usize) -> io::Result<Value> {
        self.values_left = self
            .values_left
            .checked_sub(1)
            .filter(|_| depth < DEPTH_LIMIT)
            .ok_or_else(invalid)?;
        Ok(match (id, self.types.get(&id).cloned()) {
            (INT, _) => Value::Int(read_int(input)?),
            // Booleans and floats are sent as these.
            (1 | UINT | 4, _) => Value::Uint(read_uint(input)?),
            (BYTES, _) => Value::Bytes(read_bytes(input)?),
            (STRING, _) => Value::Text(String::from_utf8_lossy(&read_bytes(input)?).into()),
            (_, Some(Type::List(item))) => {
                let items = (0..read_uint(input)?).map(|_| self.value(item, input, depth + 1));
                Value::List(items.collect::<io::Result<_>>()?)
            }
            (_, Some(Type::Struct(fields))) => {
                let (mut fields, mut values) = (fields.into_iter(), Vec::new());
                while let Some(skipped) = read_uint(input)?.checked_sub(1) {
                    let (name, id) = fields.nth(skipped as usize).ok_or_else(invalid)?;
                    values.push((name, self.value(id, input, depth + 1)?));
                }
                Value::Struct(values)
            }
            (_, None) => return Err(invalid()),
        })
    }
}

fn write_uint(number: u64, output: &mut Vec<u8>) {
    if number < 0x80 {
        return output.push(number as u8);
    }
    let unused = number.leading_zeros() as usize / 8;
    output.push((8 - unused as u8).wrapping_neg());
    output.extend(number.to_be_bytes().into_iter().skip(unused));
}

fn write_int(number: i64, output: &mut Vec<u8>) {
    write_uint(((number << 1) ^ (number >> 63)).cast_unsigned(), output);
}

fn write_bytes(bytes: &[u8], output: &mut Vec<u8>) {
    write_uint(bytes.len() as u64, output);
    output.extend(bytes);
}

/// An empty list has no type to give, so its field is left out.
fn is_sent(value: &Value) -> bool {
    !matches!(value, Value::List(items) if items.is_empty())
}

/// A field that is zero is left out, since Go would take it for a pointer to zero.
fn write_value(value: &Value, output: &mut Vec<u8>) {
    match value {
        &Value::Int(number) => write_int(number, output),
        &Value::Uint(number) => write_uint(number, output),
        Value::Bytes(_) | Value::Text(_) => write_bytes(value.bytes(), output),
        Value::List(items) => {
            write_uint(items.len() as u64, output);
            items.iter().for_each(|item| write_value(item, output));
        }
        Value::Struct(fields) => {
            let mut step = 0;
            for (_, value) in fields.iter().filter(|(_, value)| is_sent(value)) {
                step += 1;
                if *value != Value::Int(0) && *value != Value::Bytes(Vec::new()) {
                    write_uint(std::mem::take(&mut step), output);
                    write_value(value, output);
                }
            }
            output.push(0);
        }
    }
}

#[derive(Default)]
pub struct Encoder {
    defined: i64,
}

impl Encoder {
    /// Appends a struct, after the definitions of its types.
    pub fn write(&mut self, value: &Value, output: &mut Vec<u8>) {
        let id = self.define(value, output);
        write_message(id, value, output);
    }

    fn define(&mut self, value: &Value, output: &mut Vec<u8>) -> i64 {
        let (place, details) = match value {
            Value::Int(_) => return INT,
            Value::Uint(_) => return UINT,
            Value::Bytes(_) => return BYTES,
            Value::Text(_) => return STRING,
            Value::List(items) => (
                1,
                Value::Int(items.first().map_or(INT, |item| self.define(item, output))),
            ),
            Value::Struct(fields) => {
                let sent = fields.iter().filter(|(_, value)| is_sent(value));
                (
                    2,
                    Value::List(
                        sent.map(|(name, value)| named(name, self.define(value, output)))
                            .collect(),
                    ),
                )
            }
        };
        let id = FIRST_FREE_ID + self.defined;
        self.defined += 1;
        // A definition has a field for each kind of type, of which one is set.
        let mut kinds = vec![(String::new(), Value::Int(0)); place];
        kinds.push((
            String::new(),
            Value::of([("CommonType", named("", id)), ("", details)]),
        ));
        write_message(-id, &Value::Struct(kinds), output);
        id
    }
}

fn named(name: &str, id: i64) -> Value {
    Value::of([("Name", Value::Text(name.into())), ("Id", Value::Int(id))])
}

fn write_message(id: i64, value: &Value, output: &mut Vec<u8>) {
    let mut message = Vec::new();
    write_int(id, &mut message);
    write_value(value, &mut message);
    write_bytes(&message, output);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read_and_any_shorter_stream_is_an_error() {
        let item = |number| {
            Value::of([
                ("Number", Value::Int(number)),
                ("Bytes", Value::Bytes(vec![7; 300])),
            ])
        };
        let value = Value::of([
            ("Items", Value::List(vec![item(-129), item(i64::MIN)])),
            ("Large", Value::Uint(u64::MAX)),
        ]);
        let mut stream = Vec::new();
        Encoder::default().write(&value, &mut stream);
        assert_eq!(Decoder::default().read(&mut &*stream).unwrap(), value);
        for length in 0..stream.len() {
            assert!(Decoder::default().read(&mut &stream[..length]).is_err());
        }
    }
}
