//! From a rule's steps to the kernel's expressions.

use kernel::{Family, octets};
use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use netlink_packet_netfilter::nftables::Expressions;

use super::wire::{self, COMMENT, DATA_VALUE, DREG};
use super::{Extension, Field, Match, Step, Verdict};

/// The first two of the 16-byte registers. A longer key runs on into the next.
const FIRST: i32 = libc::NFT_REG32_00;
const SECOND: i32 = libc::NFT_REG32_04;

pub(super) fn number(kind: u16, value: i32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

fn text(kind: u16, value: &str) -> DefaultNla {
    DefaultNla::new(kind, [value.as_bytes(), &[0]].concat())
}

fn nested(kind: u16, inner: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

fn data(kind: u16, bytes: &[u8]) -> DefaultNla {
    nested(kind, &[DefaultNla::new(DATA_VALUE, bytes.into())])
}

/// User data is a list of type, length and value, which only `nft` gives a meaning.
pub(super) fn comment_as_user_data(comment: &str) -> Vec<u8> {
    let text: Vec<u8> = comment.bytes().take(128).chain([0]).collect();
    [&[COMMENT, text.len() as u8], text.as_slice()].concat()
}

pub(super) fn expressions(steps: &[Step]) -> Vec<Expressions> {
    let mut encoder = Encoder(Vec::new());
    steps.iter().for_each(|step| encoder.step(step));
    encoder.0
}

struct Encoder(Vec<Expressions>);

impl Encoder {
    fn step(&mut self, step: &Step) {
        match step {
            Step::Match(test) => self.test(test),
            Step::Lookup { key, set, negated } => {
                let flags = number(wire::LOOKUP_FLAGS, (*negated).into());
                self.lookup(key, FIRST, set, flags);
            }
            Step::Dispatch { key, map } => {
                let to_verdict = number(wire::LOOKUP_DREG, libc::NFT_REG_VERDICT);
                self.lookup(key, FIRST, map, to_verdict);
            }
            Step::Dnat {
                family,
                key,
                addresses,
                ports,
            } => {
                self.lookup(key, FIRST, addresses, number(wire::LOOKUP_DREG, FIRST));
                self.lookup(key, SECOND, ports, number(wire::LOOKUP_DREG, SECOND));
                self.dnat(*family);
            }
            Step::DnatTo(address, port) => {
                self.constant(FIRST, &octets(*address));
                self.constant(SECOND, &port.to_be_bytes());
                self.dnat(Family::of(*address));
            }
            Step::Masquerade => self.push("masq", []),
            Step::LabelFlow(labels) => {
                self.constant(FIRST, labels);
                let key = number(wire::CT_KEY, libc::NFT_CT_LABELS);
                self.push("ct", [key, number(wire::CT_SREG, FIRST)]);
            }
            Step::SetMark(bits) => {
                self.load(&[Field::Mark], FIRST);
                self.bitwise(&(!bits).to_ne_bytes(), &bits.to_ne_bytes());
                let key = number(wire::META_KEY, libc::NFT_META_MARK);
                self.push("meta", [key, number(wire::META_SREG, FIRST)]);
            }
            Step::Limit(rate) => {
                let wide = |kind, value: u64| DefaultNla::new(kind, value.to_be_bytes().into());
                let attributes = [
                    wide(wire::LIMIT_RATE, (*rate).into()),
                    wide(wire::LIMIT_UNIT, 1),
                    number(wire::LIMIT_BURST, rate.cast_signed()),
                ];
                self.push("limit", attributes);
            }
            Step::Trace => {
                self.constant(FIRST, &[1]);
                let key = number(wire::META_KEY, libc::NFT_META_NFTRACE);
                self.push("meta", [key, number(wire::META_SREG, FIRST)]);
            }
            Step::ExtensionMatch(extension) => self.extension("match", extension),
            Step::ExtensionTarget(extension) => self.extension("target", extension),
            Step::Count => self.push("counter", []),
            Step::Verdict(verdict) => self.verdict(verdict),
            // Only the decoder makes these. The kernel would refuse it.
            Step::Other(name) => self.push(name, []),
        }
    }

    fn push(&mut self, name: &str, attributes: impl IntoIterator<Item = DefaultNla>) {
        self.0.push(Expressions::Other {
            expression_type: name.into(),
            attributes: attributes.into_iter().collect(),
        });
    }

    fn load(&mut self, key: &[Field], mut register: i32) {
        for &field in key {
            let (name, attributes) = wire::reader_of(field);
            let attributes = attributes.into_iter().chain([(DREG, register)]);
            self.push(name, attributes.map(|(kind, value)| number(kind, value)));
            register += field.length().div_ceil(4) as i32;
        }
    }

    fn constant(&mut self, register: i32, value: &[u8]) {
        let value = data(wire::IMMEDIATE_DATA, value);
        self.push("immediate", [number(DREG, register), value]);
    }

    fn bitwise(&mut self, and: &[u8], xor: &[u8]) {
        let attributes = [
            number(wire::BITWISE_SREG, FIRST),
            number(wire::BITWISE_DREG, FIRST),
            number(wire::BITWISE_LEN, and.len() as i32),
            data(wire::BITWISE_MASK, and),
            data(wire::BITWISE_XOR, xor),
        ];
        self.push("bitwise", attributes);
    }

    fn test(&mut self, test: &Match) {
        self.load(&[test.field], FIRST);
        let mut value = test.value.clone();
        if !test.is_exact() {
            self.bitwise(&test.mask, &vec![0; test.mask.len()]);
        } else if let Field::InputName | Field::OutputName = test.field
            && let Some(end) = value.iter().position(|&byte| byte == 0)
        {
            // iptables takes the length of the comparison for that of the name.
            value.truncate(end + 1);
        }
        let operator = match test.negated {
            false => libc::NFT_CMP_EQ,
            true => libc::NFT_CMP_NEQ,
        };
        let attributes = [
            number(wire::CMP_SREG, FIRST),
            number(wire::CMP_OP, operator),
            data(wire::CMP_DATA, &value),
        ];
        self.push("cmp", attributes);
    }

    fn lookup(&mut self, key: &[Field], register: i32, set: &str, effect: DefaultNla) {
        self.load(key, register);
        let source = number(wire::LOOKUP_SREG, register);
        self.push("lookup", [text(wire::LOOKUP_SET, set), source, effect]);
    }

    fn dnat(&mut self, family: Family) {
        let attributes = [
            number(wire::NAT_TYPE, libc::NFT_NAT_DNAT),
            number(wire::NAT_FAMILY, wire::family_number(family)),
            number(wire::NAT_REG_ADDR_MIN, FIRST),
            number(wire::NAT_REG_PROTO_MIN, SECOND),
        ];
        self.push("nat", attributes);
    }

    fn extension(&mut self, kind: &str, extension: &Extension) {
        let attributes = [
            text(wire::EXTENSION_NAME, &extension.name),
            number(wire::EXTENSION_REV, extension.revision.cast_signed()),
            DefaultNla::new(wire::EXTENSION_INFO, extension.info.clone()),
        ];
        self.push(kind, attributes);
    }

    fn verdict(&mut self, verdict: &Verdict) {
        let (code, chain) = match verdict {
            Verdict::Accept => (libc::NF_ACCEPT, None),
            Verdict::Drop => (libc::NF_DROP, None),
            Verdict::Return => (libc::NFT_RETURN, None),
            Verdict::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
            Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
        };
        let mut parts = vec![number(wire::VERDICT_CODE, code)];
        parts.extend(chain.map(|chain| text(wire::VERDICT_CHAIN, chain)));
        let verdict = nested(wire::IMMEDIATE_DATA, &[nested(wire::DATA_VERDICT, &parts)]);
        self.push("immediate", [number(DREG, libc::NFT_REG_VERDICT), verdict]);
    }
}
