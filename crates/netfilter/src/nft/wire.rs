//! The numbers of linux/netfilter/nf_tables.h and nf_tables_compat.h that both the encoder and
//! the decoder need. The packet crate has no types for many of these expressions.

use kernel::Family;

use super::Field;

pub const LIST_ELEM: u16 = 1;
pub const EXPR_NAME: u16 = 1;
pub const EXPR_DATA: u16 = 2;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;

/// In `payload`, `meta`, `ct`, `fib` and `immediate` alike.
pub const DREG: u16 = 1;
pub const PAYLOAD_BASE: u16 = 2;
pub const PAYLOAD_OFFSET: u16 = 3;
pub const PAYLOAD_LEN: u16 = 4;
pub const META_KEY: u16 = 2;
pub const META_SREG: u16 = 3;
pub const CT_KEY: u16 = 2;
pub const CT_DIRECTION: u16 = 3;
pub const CT_SREG: u16 = 4;
pub const FIB_RESULT: u16 = 2;
pub const FIB_FLAGS: u16 = 3;
pub const IMMEDIATE_DATA: u16 = 2;

pub const BITWISE_SREG: u16 = 1;
pub const BITWISE_DREG: u16 = 2;
pub const BITWISE_LEN: u16 = 3;
pub const BITWISE_MASK: u16 = 4;
pub const BITWISE_XOR: u16 = 5;
pub const CMP_SREG: u16 = 1;
pub const CMP_OP: u16 = 2;
pub const CMP_DATA: u16 = 3;
pub const LOOKUP_SET: u16 = 1;
pub const LOOKUP_SREG: u16 = 2;
pub const LOOKUP_DREG: u16 = 3;
pub const LOOKUP_FLAGS: u16 = 5;
pub const LIMIT_RATE: u16 = 1;
pub const LIMIT_UNIT: u16 = 2;
pub const LIMIT_BURST: u16 = 3;
pub const NAT_TYPE: u16 = 1;
pub const NAT_FAMILY: u16 = 2;
pub const NAT_REG_ADDR_MIN: u16 = 3;
pub const NAT_REG_ADDR_MAX: u16 = 4;
pub const NAT_REG_PROTO_MIN: u16 = 5;
pub const NAT_REG_PROTO_MAX: u16 = 6;
pub const NAT_FLAGS: u16 = 7;
/// In `match` and `target` alike.
pub const EXTENSION_NAME: u16 = 1;
pub const EXTENSION_REV: u16 = 2;
pub const EXTENSION_INFO: u16 = 3;

pub const IPV4_PROTOCOL_AT: i32 = 9;

/// The type of a comment among a rule's or an element's user data.
pub const COMMENT: u8 = 0;

/// The expression that reads a field, and its attributes but for the register.
pub fn reader_of(field: Field) -> (&'static str, Vec<(u16, i32)>) {
    const FIB_RESULT_ADDRTYPE: i32 = 3;
    const FIB_F_SADDR: i32 = 1;
    const FIB_F_DADDR: i32 = 2;
    let payload = |base, offset| {
        let length = field.length() as i32;
        let place = [
            (PAYLOAD_BASE, base),
            (PAYLOAD_OFFSET, offset),
            (PAYLOAD_LEN, length),
        ];
        ("payload", place.into())
    };
    let network = |offset| payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset);
    let meta = |key| ("meta", vec![(META_KEY, key)]);
    let flow = |key| ("ct", vec![(CT_KEY, key)]);
    let fib = |end| {
        let question = [(FIB_RESULT, FIB_RESULT_ADDRTYPE), (FIB_FLAGS, end)];
        ("fib", question.into())
    };
    match field {
        Field::Source(family) => network(family.pick(12, 8)),
        Field::Destination(family) => network(family.pick(16, 24)),
        Field::DestinationPort => payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2),
        Field::Transport { offset, .. } => {
            payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset.into())
        }
        Field::SourceMac => payload(libc::NFT_PAYLOAD_LL_HEADER, 6),
        Field::Protocol => meta(libc::NFT_META_L4PROTO),
        Field::InputIndex => meta(libc::NFT_META_IIF),
        Field::InputType => meta(libc::NFT_META_IIFTYPE),
        Field::InputName => meta(libc::NFT_META_IIFNAME),
        Field::OutputName => meta(libc::NFT_META_OIFNAME),
        Field::OutputIndex => meta(libc::NFT_META_OIF),
        Field::Mark => meta(libc::NFT_META_MARK),
        Field::FlowState => flow(libc::NFT_CT_STATE),
        Field::FlowStatus => flow(libc::NFT_CT_STATUS),
        Field::FlowLabels => flow(libc::NFT_CT_LABELS),
        Field::SourceType => fib(FIB_F_SADDR),
        Field::DestinationType => fib(FIB_F_DADDR),
    }
}

pub fn family_number(family: Family) -> i32 {
    family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6)
}
