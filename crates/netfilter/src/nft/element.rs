//! Set elements on the wire. A port is three of them, so one call may send many thousand.

use kernel::netlink::{Attributes, Request, Writer};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};

use super::encode::comment_as_user_data;
use super::wire::{DATA_VALUE, DATA_VERDICT, LIST_ELEM, VERDICT_CHAIN, VERDICT_CODE};
use super::{Listed, Table, Value, Verdict, decode};

// From linux/netfilter/nf_tables.h.
const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_USERDATA: u16 = 6;

pub(super) fn get_all(table: Table, set: &str) -> Request {
    request(libc::NFT_MSG_GETSETELEM, 0, about_set(table, set))
}

pub(super) fn get(table: Table, set: &str, key: &[u8]) -> Request {
    let body = about_element(table, set, key, |_| ());
    request(libc::NFT_MSG_GETSETELEM, 0, body)
}

pub(super) fn add(table: Table, set: &str, element: &Listed) -> Request {
    let body = about_element(table, set, &element.key, |rest| {
        let comment = comment_as_user_data(&element.comment);
        rest.bytes(NFTA_SET_ELEM_USERDATA, &comment);
        write_value(rest, &element.value);
    });
    // Without EXCL, an element that appeared meanwhile would silently keep its owner.
    request(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE | NLM_F_EXCL, body)
}

pub(super) fn delete(table: Table, set: &str, key: &[u8]) -> Request {
    let body = about_element(table, set, key, |_| ());
    request(libc::NFT_MSG_DELSETELEM, 0, body)
}

fn request(message: i32, flags: u16, body: Writer) -> Request {
    let kind = libc::NFNL_SUBSYS_NFTABLES << 8 | message;
    Request::written(kind as u16, flags, body)
}

fn about_set(table: Table, set: &str) -> Writer {
    let mut body = Writer::after(&[table.family().into(), 0, 0, 0]);
    body.text(NFTA_SET_ELEM_LIST_TABLE, table.name());
    body.text(NFTA_SET_ELEM_LIST_SET, set);
    body
}

fn about_element(
    table: Table,
    set: &str,
    key: &[u8],
    write_rest: impl FnOnce(&mut Writer),
) -> Writer {
    let mut body = about_set(table, set);
    body.nested(NFTA_SET_ELEM_LIST_ELEMENTS, |list| {
        list.nested(LIST_ELEM, |element| {
            element.nested(NFTA_SET_ELEM_KEY, |data| data.bytes(DATA_VALUE, key));
            write_rest(element);
        });
    });
    body
}

fn write_value(element: &mut Writer, value: &Value) {
    match value {
        Value::None => {}
        Value::Bytes(bytes) => {
            element.nested(NFTA_SET_ELEM_DATA, |data| data.bytes(DATA_VALUE, bytes));
        }
        Value::Jump(chain) => element.nested(NFTA_SET_ELEM_DATA, |data| {
            data.nested(DATA_VERDICT, |verdict| {
                verdict.bytes(VERDICT_CODE, &libc::NFT_JUMP.to_be_bytes());
                verdict.text(VERDICT_CHAIN, chain);
            });
        }),
    }
}

/// The elements in one message of the kernel's.
pub(super) fn listed_in(body: Attributes) -> Vec<Listed> {
    let elements = body.nested(NFTA_SET_ELEM_LIST_ELEMENTS).all(LIST_ELEM);
    let read = |element: Attributes| {
        let data = element.nested(NFTA_SET_ELEM_DATA);
        let value = match (data.bytes(DATA_VALUE), decode::verdict_in(data)) {
            (Some(bytes), _) => Value::Bytes(bytes.into()),
            (None, Some(Verdict::Jump(chain))) => Value::Jump(chain),
            (None, _) => Value::None,
        };
        Some(Listed {
            key: element.nested(NFTA_SET_ELEM_KEY).bytes(DATA_VALUE)?.into(),
            value,
            comment: decode::comment_in(element.bytes(NFTA_SET_ELEM_USERDATA)),
        })
    };
    elements.map(Attributes).filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use kernel::Family;
    use netlink_packet_netfilter::nftables::{
        self, DataAttribute, ListAttribute, NfTablesMessage, SetElementAttribute, SetElementList,
        SetElementMessage, VerdictAttribute,
    };

    use super::*;
    use crate::nft::client;

    const TABLES: [Table; 3] = [
        Table::ours(Family::V4),
        Table::ours(Family::V6),
        Table::OUR_BRIDGE,
    ];

    fn typed(table: Table, set: &str, element: Vec<SetElementAttribute>) -> SetElementMessage {
        let mut attributes = vec![
            SetElementList::Table(table.name().into()),
            SetElementList::Set(set.into()),
        ];
        if !element.is_empty() {
            let elements = vec![ListAttribute::Element(element)];
            attributes.push(SetElementList::Elements(elements));
        }
        SetElementMessage { attributes }
    }

    fn typed_key(key: &[u8]) -> SetElementAttribute {
        SetElementAttribute::Key(DataAttribute::Value(key.into()))
    }

    /// Every table, with words that need each amount of padding.
    fn cases() -> impl Iterator<Item = (Table, &'static str)> {
        let words = ["a", "ab", "abc", "abcd"];
        (TABLES.into_iter()).flat_map(move |table| words.map(|word| (table, word)))
    }

    #[test]
    fn reads_and_deletes_are_the_packet_crates_byte_for_byte() {
        for (table, word) in cases() {
            let key = word.as_bytes();
            let one = || typed(table, word, vec![typed_key(key)]);
            let wanted = [
                NfTablesMessage::GetSetElement(typed(table, word, Vec::new())),
                NfTablesMessage::GetSetElement(one()),
                NfTablesMessage::DeleteSetElement(one()),
            ];
            let written = [
                get_all(table, word),
                get(table, word, key),
                delete(table, word, key),
            ];
            assert_eq!(written, wanted.map(|one| client::request(table, 0, one)));
        }
    }

    #[test]
    fn so_is_the_adding_of_each_kind_of_value() {
        for (table, word) in cases() {
            let jump = DataAttribute::Verdict(vec![
                VerdictAttribute::Code(nftables::Verdict::Jump),
                VerdictAttribute::Chain(word.into()),
            ]);
            let bytes = DataAttribute::Value(word.into());
            for (value, data) in [
                (Value::None, None),
                (Value::Bytes(word.into()), Some(bytes)),
                (Value::Jump(word.into()), Some(jump)),
            ] {
                let element = Listed {
                    key: word.into(),
                    value,
                    comment: word.into(),
                };
                let comment = SetElementAttribute::UserData(comment_as_user_data(word));
                let mut attributes = vec![typed_key(&element.key), comment];
                attributes.extend(data.map(SetElementAttribute::Data));
                let message = NfTablesMessage::NewSetElement(typed(table, word, attributes));
                let wanted = client::request(table, NLM_F_CREATE | NLM_F_EXCL, message);
                assert_eq!(add(table, word, &element), wanted);
            }
        }
    }
}
