//! From the kernel's expressions to a rule's steps, whichever program wrote them.
//!
//! The expressions are run with a note in each register of what it holds. So it makes no
//! difference which registers a program chose, or whether it masked an address or loaded less of it.

use kernel::netlink::Attributes;
use kernel::{Family, address_from};

use super::wire::{self, DATA_VALUE, DREG};
use super::{Extension, Field, ListedRule, Match, Rule, Step, Verdict};

const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;

/// `family` is the table's. A table for both has none.
pub(super) fn rule(attributes: Attributes, family: Option<Family>) -> Option<ListedRule> {
    let mut decoder = Decoder {
        family,
        registers: Vec::new(),
        steps: Vec::new(),
    };
    for (name, data) in expressions(attributes) {
        if decoder.run(&name, data).is_none() {
            decoder.registers.clear();
            decoder.steps.push(Step::Other(name));
        }
    }
    Some(ListedRule {
        handle: u64::from_be_bytes(attributes.array(NFTA_RULE_HANDLE)?),
        rule: Rule {
            comment: comment_in(attributes.bytes(NFTA_RULE_USERDATA)),
            steps: decoder.steps,
        },
    })
}

/// The name and the attributes of each expression of a rule.
pub(super) fn expressions(rule: Attributes) -> impl Iterator<Item = (String, Attributes)> {
    let listed = rule.nested(NFTA_RULE_EXPRESSIONS).all(wire::LIST_ELEM);
    listed.map(Attributes).map(|expression| {
        let name = expression.text(wire::EXPR_NAME).unwrap_or_default();
        (name, expression.nested(wire::EXPR_DATA))
    })
}

pub(super) fn verdict_in(data: Attributes) -> Option<Verdict> {
    let verdict = data.nested(wire::DATA_VERDICT);
    match number(verdict, wire::VERDICT_CODE)? {
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NF_DROP => Some(Verdict::Drop),
        libc::NFT_RETURN => Some(Verdict::Return),
        libc::NFT_JUMP => verdict.text(wire::VERDICT_CHAIN).map(Verdict::Jump),
        libc::NFT_GOTO => verdict.text(wire::VERDICT_CHAIN).map(Verdict::Goto),
        _ => None,
    }
}

pub(super) fn comment_in(user_data: Option<&[u8]>) -> String {
    let mut rest = user_data.unwrap_or_default();
    while let Some((&[kind, length], tail)) = rest.split_first_chunk() {
        let Some((value, tail)) = tail.split_at_checked(length.into()) else {
            break;
        };
        if kind == wire::COMMENT {
            return Attributes::c_string(value);
        }
        rest = tail;
    }
    String::new()
}

fn number(data: Attributes, kind: u16) -> Option<i32> {
    data.big_endian(kind).map(u32::cast_signed)
}

/// The kernel numbers the same space as four wide registers and as sixteen narrow ones. This gives
/// the narrow one, counted from zero.
fn register(data: Attributes, kind: u16) -> Option<usize> {
    match usize::try_from(number(data, kind)?).ok()? {
        wide @ 1..=4 => Some((wide - 1) * 4),
        narrow => narrow.checked_sub(libc::NFT_REG32_00 as usize),
    }
}

#[derive(Clone)]
enum Content {
    /// `field & and ^ xor`
    Field {
        field: Field,
        and: Vec<u8>,
        xor: Vec<u8>,
    },
    Constant(Vec<u8>),
    Mapped {
        key: Vec<Field>,
        map: String,
    },
}

struct Decoder {
    family: Option<Family>,
    /// What has been put in registers and not used yet.
    registers: Vec<(usize, Content)>,
    steps: Vec<Step>,
}

impl Decoder {
    /// `None` for an expression that no [`Step`] describes.
    fn run(&mut self, name: &str, data: Attributes) -> Option<()> {
        let step = match name {
            "counter" => return Some(()),
            "meta" if data.bytes(wire::META_SREG).is_some() => self.set_mark(data)?,
            "ct" if data.bytes(wire::CT_SREG).is_some() => self.label_flow(data)?,
            "payload" | "meta" | "ct" | "fib" => return self.load(name, data),
            "bitwise" => return self.bitwise(data),
            "cmp" => return self.compare(data),
            "lookup" => return self.lookup(data),
            "immediate" => return self.immediate(data),
            "nat" => self.dnat(data)?,
            "masq" if data.0.is_empty() => Step::Masquerade,
            "match" => Step::ExtensionMatch(extension(data)?),
            "target" => Step::ExtensionTarget(extension(data)?),
            _ => return None,
        };
        self.steps.push(step);
        Some(())
    }

    fn put(&mut self, register: usize, content: Content) {
        self.registers.retain(|&(other, _)| other != register);
        self.registers.push((register, content));
    }

    fn take(&mut self, register: usize) -> Option<Content> {
        let place = self.registers.iter().position(|one| one.0 == register)?;
        Some(self.registers.swap_remove(place).1)
    }

    fn load(&mut self, name: &str, data: Attributes) -> Option<()> {
        let field = self.field_read_by(name, data)?;
        let length = match name {
            "payload" => number(data, wire::PAYLOAD_LEN)? as usize,
            _ => field.length(),
        };
        if length > field.length() {
            return None;
        }
        let mut and = vec![0xff; length];
        and.resize(field.length(), 0);
        let xor = vec![0; field.length()];
        self.put(register(data, DREG)?, Content::Field { field, and, xor });
        Some(())
    }

    fn field_read_by(&self, name: &str, data: Attributes) -> Option<Field> {
        const WITHOUT_FAMILY: [Field; 13] = [
            Field::Protocol,
            Field::DestinationPort,
            Field::InputName,
            Field::OutputName,
            Field::SourceType,
            Field::DestinationType,
            Field::FlowState,
            Field::FlowStatus,
            Field::FlowLabels,
            Field::Mark,
            Field::InputIndex,
            Field::InputType,
            Field::SourceMac,
        ];
        if name == "ct" && data.bytes(wire::CT_DIRECTION).is_some() {
            return None;
        }
        // iptables 1.8.10 and later read IPv4's protocol from the header, as `ip protocol` does in nft.
        let place = [wire::PAYLOAD_BASE, wire::PAYLOAD_OFFSET].map(|kind| number(data, kind));
        if (name, self.family) == ("payload", Some(Family::V4))
            && place == [libc::NFT_PAYLOAD_NETWORK_HEADER, wire::IPV4_PROTOCOL_AT].map(Some)
        {
            return Some(Field::Protocol);
        }
        let is_read = |&field: &Field| {
            let (reader, attributes) = wire::reader_of(field);
            reader == name
                && attributes.into_iter().all(|(kind, value)| {
                    (name, kind) == ("payload", wire::PAYLOAD_LEN)
                        || number(data, kind) == Some(value)
                })
        };
        let addresses = (self.family.into_iter())
            .flat_map(|family| [Field::Source(family), Field::Destination(family)]);
        addresses.chain(WITHOUT_FAMILY).find(is_read)
    }

    fn bitwise(&mut self, data: Attributes) -> Option<()> {
        let source = self.take(register(data, wire::BITWISE_SREG)?)?;
        let Content::Field {
            field,
            mut and,
            mut xor,
        } = source
        else {
            return None;
        };
        let masks = data.nested(wire::BITWISE_MASK).bytes(DATA_VALUE)?;
        let flips = data.nested(wire::BITWISE_XOR).bytes(DATA_VALUE)?;
        for ((and, xor), (mask, flip)) in and.iter_mut().zip(&mut xor).zip(masks.iter().zip(flips))
        {
            *and &= mask;
            *xor = (*xor & mask) ^ flip;
        }
        let content = Content::Field { field, and, xor };
        self.put(register(data, wire::BITWISE_DREG)?, content);
        Some(())
    }

    fn compare(&mut self, data: Attributes) -> Option<()> {
        let Content::Field { field, and, xor } = self.take(register(data, wire::CMP_SREG)?)? else {
            return None;
        };
        let value = data.nested(wire::CMP_DATA).bytes(DATA_VALUE)?;
        if value.len() > field.length() || xor.iter().any(|&byte| byte != 0) {
            return None;
        }
        let mut test = match number(data, wire::CMP_OP)? {
            libc::NFT_CMP_EQ => Match::equal(field, value),
            libc::NFT_CMP_NEQ => !Match::equal(field, value),
            _ => return None,
        };
        test.mask = and;
        // Nothing follows the end of a name.
        let is_a_whole_name =
            matches!(field, Field::InputName | Field::OutputName) && value.contains(&0);
        if !is_a_whole_name {
            test.mask.truncate(value.len());
            test.mask.resize(field.length(), 0);
        }
        // `nft` puts this before any look at a MAC.
        if test != Match::equal(Field::InputType, &libc::ARPHRD_ETHER.to_ne_bytes()) {
            self.steps.push(Step::Match(test));
        }
        Some(())
    }

    /// The whole fields that lie side by side from `register` on.
    fn key_at(&mut self, mut register: usize) -> Option<Vec<Field>> {
        let mut key = Vec::new();
        while let Some(content) = self.take(register) {
            let Content::Field { field, and, xor } = content else {
                return None;
            };
            if and.iter().any(|&byte| byte != 0xff) || xor.iter().any(|&byte| byte != 0) {
                return None;
            }
            key.push(field);
            register += field.length().div_ceil(4);
        }
        (!key.is_empty()).then_some(key)
    }

    fn lookup(&mut self, data: Attributes) -> Option<()> {
        let key = self.key_at(register(data, wire::LOOKUP_SREG)?)?;
        let set = data.text(wire::LOOKUP_SET)?;
        match number(data, wire::LOOKUP_DREG) {
            None => {
                let negated = number(data, wire::LOOKUP_FLAGS).is_some_and(|flags| flags != 0);
                self.steps.push(Step::Lookup { key, set, negated });
            }
            Some(libc::NFT_REG_VERDICT) => self.steps.push(Step::Dispatch { key, map: set }),
            Some(_) => {
                let content = Content::Mapped { key, map: set };
                self.put(register(data, wire::LOOKUP_DREG)?, content);
            }
        }
        Some(())
    }

    fn immediate(&mut self, data: Attributes) -> Option<()> {
        let value = data.nested(wire::IMMEDIATE_DATA);
        match value.bytes(DATA_VALUE) {
            Some(bytes) => self.put(register(data, DREG)?, Content::Constant(bytes.into())),
            None => self.steps.push(Step::Verdict(verdict_in(value)?)),
        }
        Some(())
    }

    fn dnat(&mut self, data: Attributes) -> Option<Step> {
        // The kernel adds these two for the registers that it is given.
        const IMPLIED_FLAGS: i32 = 0b11;
        let is_one =
            |first, last| number(data, last).is_none_or(|to| Some(to) == number(data, first));
        let is_plain = number(data, wire::NAT_TYPE) == Some(libc::NFT_NAT_DNAT)
            && number(data, wire::NAT_FLAGS).unwrap_or_default() & !IMPLIED_FLAGS == 0
            && is_one(wire::NAT_REG_ADDR_MIN, wire::NAT_REG_ADDR_MAX)
            && is_one(wire::NAT_REG_PROTO_MIN, wire::NAT_REG_PROTO_MAX);
        if !is_plain {
            return None;
        }
        let address = self.take(register(data, wire::NAT_REG_ADDR_MIN)?)?;
        let port = self.take(register(data, wire::NAT_REG_PROTO_MIN)?)?;
        match (address, port) {
            (Content::Constant(address), Content::Constant(port)) => Some(Step::DnatTo(
                address_from(&address)?,
                u16::from_be_bytes(*port.first_chunk()?),
            )),
            (
                Content::Mapped { key, map },
                Content::Mapped {
                    key: same,
                    map: ports,
                },
            ) if key == same => Some(Step::Dnat {
                family: self.family?,
                key,
                addresses: map,
                ports,
            }),
            _ => None,
        }
    }

    fn label_flow(&mut self, data: Attributes) -> Option<Step> {
        let content = self.take(register(data, wire::CT_SREG)?)?;
        match (number(data, wire::CT_KEY)?, content) {
            (libc::NFT_CT_LABELS, Content::Constant(labels)) => Some(Step::LabelFlow(labels)),
            _ => None,
        }
    }

    fn set_mark(&mut self, data: Attributes) -> Option<Step> {
        let Content::Field { field, and, xor } = self.take(register(data, wire::META_SREG)?)?
        else {
            return None;
        };
        let kept = u32::from_ne_bytes(*and.first_chunk()?);
        let bits = u32::from_ne_bytes(*xor.first_chunk()?);
        let is_mark = field == Field::Mark && number(data, wire::META_KEY)? == libc::NFT_META_MARK;
        (is_mark && kept == !bits).then_some(Step::SetMark(bits))
    }
}

fn extension(data: Attributes) -> Option<Extension> {
    Some(Extension {
        name: data.text(wire::EXTENSION_NAME)?,
        revision: data.big_endian(wire::EXTENSION_REV)?,
        info: data.bytes(wire::EXTENSION_INFO)?.into(),
    })
}
