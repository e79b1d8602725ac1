//! Builds rules. Each method adds what one phrase of the `nft` language would.

use ipnetwork::IpNetwork;
use kernel::{Family, octets};
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};

use super::model::{Maps, Set};

/// Something that a rule can read from a packet.
#[derive(Clone, Copy)]
pub(crate) enum Load {
    Source(Family),
    Destination(Family),
    Protocol,
    DestinationPort,
    SourceMac,
    InputIndex,
    InputName,
    Mark,
    /// Local, unicast and so on, by the routing table.
    DestinationType,
    FlowState,
    FlowStatus,
    FlowLabels,
}

// Attributes that the packet crate has no types for, from linux/netfilter/nf_tables.h.
const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_CT_SREG: u16 = 4;
const NFTA_FIB_DREG: u16 = 1;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFTA_NAT_TYPE: u16 = 1;
const NFTA_NAT_FAMILY: u16 = 2;
const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
const NFTA_NAT_REG_PROTO_MIN: u16 = 5;
const NFT_FIB_RESULT_ADDRTYPE: i32 = 3;
const NFTA_FIB_F_DADDR: i32 = 2;

/// The register that starts `offset` bytes into the data registers.
fn register(offset: usize) -> i32 {
    libc::NFT_REG32_00 + (offset / 4) as i32
}

fn typed(number: i32) -> Register {
    Register::from(number.cast_unsigned())
}

const FIRST: Register = Register::Reg1;

fn untyped(name: &str, attributes: &[(u16, i32)]) -> Expressions {
    let attributes = attributes
        .iter()
        .map(|&(kind, value)| DefaultNla::new(kind, value.to_be_bytes().into()));
    Expressions::Other {
        expression_type: name.into(),
        attributes: attributes.collect(),
    }
}

impl Load {
    /// The expression that puts it in a register, and how many bytes it fills.
    fn into_register(self, to: i32) -> (Expressions, usize) {
        let payload = |base: i32, offset, length: u32| {
            let place = [
                Payload::Base(base.cast_unsigned()),
                Payload::Offset(offset),
                Payload::Len(length),
            ];
            (
                Expressions::Payload(
                    [&[Payload::DestinationRegister(typed(to))], &place[..]].concat(),
                ),
                length as usize,
            )
        };
        let meta = |key, length| {
            (
                Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(typed(to))]),
                length,
            )
        };
        let flow = |key, length| {
            (
                untyped("ct", &[(NFTA_CT_KEY, key), (NFTA_CT_DREG, to)]),
                length,
            )
        };
        match self {
            Self::Source(family) => payload(
                libc::NFT_PAYLOAD_NETWORK_HEADER,
                family.pick(12, 8),
                family.pick(4, 16),
            ),
            Self::Destination(family) => payload(
                libc::NFT_PAYLOAD_NETWORK_HEADER,
                family.pick(16, 24),
                family.pick(4, 16),
            ),
            Self::DestinationPort => payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
            Self::SourceMac => payload(libc::NFT_PAYLOAD_LL_HEADER, 6, 6),
            Self::Protocol => meta(MetaKey::L4Proto, 1),
            Self::InputIndex => meta(MetaKey::Iif, 4),
            Self::InputName => meta(MetaKey::Iifname, 16),
            Self::Mark => meta(MetaKey::Mark, 4),
            Self::FlowState => flow(libc::NFT_CT_STATE, 4),
            Self::FlowStatus => flow(libc::NFT_CT_STATUS, 4),
            Self::FlowLabels => flow(libc::NFT_CT_LABELS, 16),
            Self::DestinationType => {
                let question = [
                    (NFTA_FIB_DREG, to),
                    (NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE),
                    (NFTA_FIB_FLAGS, NFTA_FIB_F_DADDR),
                ];
                (untyped("fib", &question), 4)
            }
        }
    }
}

pub(crate) fn jump_to(chain: &str) -> DataAttribute {
    DataAttribute::Verdict(vec![
        VerdictAttribute::Code(Verdict::Jump),
        VerdictAttribute::Chain(chain.into()),
    ])
}

pub(crate) struct Rule {
    pub comment: String,
    pub expressions: Vec<Expressions>,
}

impl Rule {
    pub fn new(comment: impl Into<String>) -> Self {
        Self {
            comment: comment.into(),
            expressions: Vec::new(),
        }
    }

    fn then(mut self, expression: Expressions) -> Self {
        self.expressions.push(expression);
        self
    }

    fn load(mut self, parts: &[Load]) -> Self {
        let mut offset = 0;
        for part in parts {
            let (expression, length) = part.into_register(register(offset));
            offset += length.next_multiple_of(4);
            self = self.then(expression);
        }
        self
    }

    fn mask(self, and: &[u8], xor: &[u8]) -> Self {
        self.then(Expressions::Bitwise(vec![
            Bitwise::SourceRegister(FIRST),
            Bitwise::DestinationRegister(FIRST),
            Bitwise::Length(and.len() as u32),
            Bitwise::Mask(DataAttribute::Value(and.into())),
            Bitwise::Xor(DataAttribute::Value(xor.into())),
        ]))
    }

    fn compare(self, equal: bool, value: &[u8]) -> Self {
        let operator = if equal {
            Operator::Equal
        } else {
            Operator::NotEqual
        };
        self.then(Expressions::Cmp(vec![
            Cmp::SourceRegister(FIRST),
            Cmp::Op(operator),
            Cmp::Data(DataAttribute::Value(value.into())),
        ]))
    }

    fn lookup(self, key: &[Load], set: Set, inverted: bool) -> Self {
        let mut lookup = vec![
            Lookup::Set(set.name.into()),
            Lookup::SourceRegister(FIRST),
            Lookup::Flags(inverted.into()),
        ];
        match set.maps {
            Maps::Nothing => {}
            Maps::ToVerdict => lookup.push(Lookup::DestinationRegister(Register::Verdict)),
            Maps::To(_) => lookup.push(Lookup::DestinationRegister(FIRST)),
        }
        self.load(key).then(Expressions::Lookup(lookup))
    }

    fn immediate(self, to: Register, data: DataAttribute) -> Self {
        self.then(Expressions::Immediate(vec![
            Immediate::DestinationRegister(to),
            Immediate::Data(data),
        ]))
    }

    pub fn equal(self, what: Load, number: u32) -> Self {
        self.load(&[what]).compare(true, &number.to_ne_bytes())
    }

    pub fn unequal(self, what: Load, number: u32) -> Self {
        self.load(&[what]).compare(false, &number.to_ne_bytes())
    }

    pub fn within(self, what: Load, subnet: IpNetwork) -> Self {
        let network = octets(subnet.network());
        self.load(&[what])
            .mask(&octets(subnet.mask()), &vec![0; network.len()])
            .compare(true, &network)
    }

    pub fn has_any(self, what: Load, bits: &[u8]) -> Self {
        let zero = vec![0; bits.len()];
        self.load(&[what]).mask(bits, &zero).compare(false, &zero)
    }

    /// Goes on if the key is in the set; a verdict map gives its verdict.
    pub fn listed(self, key: &[Load], set: Set) -> Self {
        self.lookup(key, set, false)
    }

    pub fn unlisted(self, key: &[Load], set: Set) -> Self {
        self.lookup(key, set, true)
    }

    /// Sends the flow to the address and port that `map` has for the key.
    pub fn dnat(self, family: Family, key: &[Load], map: Set) -> Self {
        self.listed(key, map).then(untyped(
            "nat",
            &[
                (NFTA_NAT_TYPE, libc::NFT_NAT_DNAT),
                (
                    NFTA_NAT_FAMILY,
                    family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6),
                ),
                (NFTA_NAT_REG_ADDR_MIN, register(0)),
                (NFTA_NAT_REG_PROTO_MIN, register(family.pick(4, 16))),
            ],
        ))
    }

    pub fn masquerade(self) -> Self {
        self.then(untyped("masq", &[]))
    }

    pub fn label_flow(self, labels: &[u8]) -> Self {
        self.immediate(FIRST, DataAttribute::Value(labels.into()))
            .then(untyped(
                "ct",
                &[
                    (NFTA_CT_KEY, libc::NFT_CT_LABELS),
                    (NFTA_CT_SREG, register(0)),
                ],
            ))
    }

    /// Sets or clears some bits of the packet's mark.
    pub fn mark(self, bits: u32, on: bool) -> Self {
        self.load(&[Load::Mark])
            .mask(
                &(!bits).to_ne_bytes(),
                &if on { bits } else { 0 }.to_ne_bytes(),
            )
            .then(Expressions::Meta(vec![
                Meta::Key(MetaKey::Mark),
                Meta::SourceRegister(FIRST),
            ]))
    }

    pub fn jump(self, chain: &str) -> Self {
        self.immediate(Register::Verdict, jump_to(chain))
    }

    pub fn leave(self) -> Self {
        self.verdict(Verdict::Return)
    }

    pub fn discard(self) -> Self {
        self.verdict(Verdict::Other(libc::NF_DROP.cast_unsigned()))
    }

    fn verdict(self, verdict: Verdict) -> Self {
        self.immediate(
            Register::Verdict,
            DataAttribute::Verdict(vec![VerdictAttribute::Code(verdict)]),
        )
    }
}
