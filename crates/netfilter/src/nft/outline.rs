//! Enough of a rule in the kernel to recognise it, whichever program wrote it.

use kernel::netlink::Attributes;

// From linux/netfilter/nf_tables.h and nf_tables_compat.h.
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
pub(super) const NFTA_LIST_ELEM: u16 = 1;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_MATCH_NAME: u16 = 1;
const NFTA_MATCH_INFO: u16 = 3;
pub(super) const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
const COMMENT: u8 = 0;

#[derive(Clone, Debug, Default)]
pub(crate) struct Outline {
    pub handle: u64,
    pub comment: String,
    /// The verdict or the chain jumped to, as iptables would name it.
    pub target: String,
    /// The values that the packet is compared with, in order.
    pub operands: Vec<Vec<u8>>,
    /// The values that a statement uses, such as the address of a DNAT.
    pub arguments: Vec<Vec<u8>>,
}

impl Outline {
    pub(super) fn read(rule: Attributes) -> Option<Self> {
        let mut outline = Self {
            handle: u64::from_be_bytes(rule.array(NFTA_RULE_HANDLE)?),
            comment: comment_in(rule.bytes(NFTA_RULE_USERDATA)),
            ..Self::default()
        };
        for expression in rule
            .nested(NFTA_RULE_EXPRESSIONS)
            .all(NFTA_LIST_ELEM)
            .map(Attributes)
        {
            let data = expression.nested(NFTA_EXPR_DATA);
            match expression.text(NFTA_EXPR_NAME)?.as_str() {
                "cmp" => outline.operands.extend(
                    data.nested(NFTA_CMP_DATA)
                        .bytes(NFTA_DATA_VALUE)
                        .map(Vec::from),
                ),
                "immediate" => {
                    let data = data.nested(NFTA_IMMEDIATE_DATA);
                    outline
                        .arguments
                        .extend(data.bytes(NFTA_DATA_VALUE).map(Vec::from));
                    outline.target = target_in(data).unwrap_or(outline.target);
                }
                "match" => {
                    let info = data.bytes(NFTA_MATCH_INFO).unwrap_or_default();
                    match data.text(NFTA_MATCH_NAME)?.as_str() {
                        "comment" => outline.comment = Attributes::c_string(info),
                        "mark" => outline.operands.extend(info.get(..4).map(Vec::from)),
                        other => outline.operands.push(other.into()),
                    }
                }
                "lookup" | "range" => outline.operands.push(b"other".into()),
                _ => {}
            }
        }
        Some(outline)
    }

    /// Whether the packet is compared with exactly these values. A name's NUL
    /// and a prefix's zero bytes may or may not be part of the comparison.
    pub fn compares(&self, values: &[Vec<u8>]) -> bool {
        let significant = |values: &[Vec<u8>]| {
            let mut values = values.to_vec();
            for value in &mut values {
                while value.pop_if(|byte| *byte == 0).is_some() {}
            }
            values.sort_unstable();
            values
        };
        significant(&self.operands) == significant(values)
    }
}

pub(super) fn target_in(data: Attributes) -> Option<String> {
    let verdict = data.nested(NFTA_DATA_VERDICT);
    verdict.text(NFTA_VERDICT_CHAIN).or_else(|| {
        match verdict.big_endian(NFTA_VERDICT_CODE)?.cast_signed() {
            libc::NF_ACCEPT => Some("ACCEPT".into()),
            libc::NF_DROP => Some("DROP".into()),
            libc::NFT_RETURN => Some("RETURN".into()),
            _ => None,
        }
    })
}

/// User data is a list of type, length and value, which only `nft` gives a meaning.
pub(super) fn comment_in(user_data: Option<&[u8]>) -> String {
    let mut rest = user_data.unwrap_or_default();
    while let Some((&[kind, length], tail)) = rest.split_first_chunk() {
        let Some((value, tail)) = tail.split_at_checked(length.into()) else {
            break;
        };
        if kind == COMMENT {
            return Attributes::c_string(value);
        }
        rest = tail;
    }
    String::new()
}

pub(super) fn comment_as_user_data(comment: &str) -> Vec<u8> {
    let text: Vec<u8> = comment.bytes().take(128).chain([0]).collect();
    [&[COMMENT, text.len() as u8], text.as_slice()].concat()
}
