//! From the file's bytes to a list of keys, each with its value and its line.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use cni::Code;
use serde_json::Value;
use toml::de::{DeTable, DeValue};

use crate::Source;

const SIZE_LIMIT: u64 = 1 << 20;

/// A value that is no table.
pub(crate) struct Entry {
    /// Those of the tables around it, and its own.
    pub keys: Vec<String>,
    pub value: Value,
    pub source: Source,
}

pub(crate) fn read(path: &Path) -> cni::Result<Option<Vec<u8>>> {
    let read = || {
        // Opening a pipe would wait for ever. `/dev/null` is a usual way to say "none".
        if !fs::metadata(path)?.is_file() && path != "/dev/null" {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        let length = (File::open(path)?.take(SIZE_LIMIT + 1)).read_to_end(&mut bytes)?;
        if length as u64 > SIZE_LIMIT {
            return Err(io::Error::other("it is larger than the limit of 1 MiB"));
        }
        Ok(bytes)
    };
    match read() {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Code::IO_FAILURE.because(format_args!(
            "cannot read the settings file {path:?}: {error}"
        ))),
    }
}

/// The entries in the order of the file, and its first mistake.
pub(crate) fn parse(path: &Path, bytes: &[u8]) -> (Vec<Entry>, Option<cni::Error>) {
    let text = match cni::json::utf8(bytes) {
        Ok(text) => text,
        Err(why) => {
            let source = Source::Line(path.into(), 1);
            return (Vec::new(), Some(source.refuses(format_args!("it {why}"))));
        }
    };
    match entries(path, &text, 1) {
        Ok(entries) => (entries, None),
        Err(error) => {
            // DEL must still find the journal that `state_dir` names, so each line above the first
            // table is read by itself.
            let lines = text
                .lines()
                .take_while(|line| !line.trim_start().starts_with('['));
            let sound = lines
                .zip(1..)
                .filter_map(|(line, number)| entries(path, line, number).ok());
            (sound.flatten().collect(), Some(error))
        }
    }
}

fn entries(path: &Path, text: &str, first_line: usize) -> cni::Result<Vec<Entry>> {
    let line_ends = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
    let source_at = |offset| {
        let line = first_line + line_ends.partition_point(|&end| end < offset);
        Source::Line(path.into(), line)
    };
    let document = DeTable::parse(text).map_err(|error| {
        let source = source_at(error.span().map_or(0, |span| span.start));
        source.refuses(format_args!("this is not valid TOML: {}", error.message()))
    })?;
    let mut leaves = Vec::new();
    gather(document.get_ref(), &mut Vec::new(), &mut leaves);
    leaves.sort_by_key(|&(offset, ..)| offset);
    let entry = |(offset, keys, value)| Entry {
        keys,
        value,
        source: source_at(offset),
    };
    Ok(leaves.into_iter().map(entry).collect())
}

/// Lists each value below `table` with its offset in the file. The parser bounds the depth.
fn gather(table: &DeTable, keys: &mut Vec<String>, leaves: &mut Vec<(usize, Vec<String>, Value)>) {
    for (key, value) in table {
        keys.push(key.get_ref().to_string());
        match value.get_ref() {
            DeValue::Table(inner) => gather(inner, keys, leaves),
            other => leaves.push((key.span().start, keys.clone(), to_json(other))),
        }
        keys.pop();
    }
}

/// No key takes a fraction, a date or a number beyond 64 bits. As text, they are refused by name.
fn to_json(value: &DeValue) -> Value {
    match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string().into(), Value::from),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(items) => items.iter().map(|item| to_json(item.get_ref())).collect(),
        DeValue::Table(members) => (members.iter())
            .map(|(key, value)| (key.get_ref().to_string(), to_json(value.get_ref())))
            .collect(),
    }
}
