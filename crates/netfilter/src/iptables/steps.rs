//! Rules as iptables-nft stores them in nftables.
//!
//! We write a match as an extension wherever there is one, since every release of iptables reads
//! those. Newer releases write some natively, and so does `nft -f` of a saved ruleset, so we
//! read both.

use std::net::SocketAddr;

use kernel::netlink::Attributes;
use kernel::{Family, address_from, octets};

use super::rule::{MULTIPORT_LIMIT, Match};
use super::{Rule, Target, Test};
use crate::Protocol;
use crate::nft::{self, Extension, Field, Step, Verdict};

/// The bits of both in a flow's state.
const ESTABLISHED_OR_RELATED: u16 = 0b110;
/// DNAT, as the extension has it among the states, and as the kernel has it in a flow's status.
const STATE_DNAT: u16 = 1 << 7;
const STATUS_DNAT: u32 = 1 << 5;
/// Where the states are in `xt_conntrack_mtinfo3`.
const STATES_AT: usize = 150;
/// Where the addresses and the ports are in `nf_nat_range`.
const NAT_ADDRESSES: [usize; 2] = [4, 20];
const NAT_PORTS: [usize; 2] = [36, 38];

/// `size` is that of its structure in linux/netfilter/, and `fields` are the offsets and the values
/// of all that is not zero.
fn extension(name: &str, revision: u32, size: usize, fields: &[(usize, &[u8])]) -> Extension {
    let mut info = vec![0; size.next_multiple_of(align_of::<u64>())];
    for &(offset, value) in fields {
        let slots = info.iter_mut().skip(offset);
        slots.zip(value).for_each(|(slot, byte)| *slot = *byte);
    }
    Extension {
        name: name.into(),
        revision,
        info,
    }
}

fn comment(text: &str) -> Extension {
    const LONGEST: usize = 255;
    let text: Vec<_> = text.bytes().take(LONGEST).collect();
    extension("comment", 0, LONGEST + 1, &[(0, &text)])
}

fn flow_in_states(states: u16) -> Extension {
    const BY_STATE: u16 = 1;
    let [flags, states] = [BY_STATE, states].map(u16::to_ne_bytes);
    extension("conntrack", 3, 164, &[(146, &flags), (STATES_AT, &states)])
}

/// `None` for what only iptables can encode.
fn match_extension(one: &Match, protocol: Option<Protocol>) -> Option<Extension> {
    let short = u16::to_ne_bytes;
    let local = short(1 << libc::RTN_LOCAL);
    Some(match (&one.test, one.negated) {
        (&Test::Port(port), false) => {
            let ports = [short(port); 2].concat();
            let any = [short(0), short(u16::MAX)].concat();
            match protocol? {
                Protocol::Tcp => extension("tcp", 0, 12, &[(0, &any), (4, &ports)]),
                Protocol::Udp => extension("udp", 0, 10, &[(0, &any), (4, &ports)]),
                Protocol::Sctp => {
                    const DESTINATION_PORTS: u32 = 2;
                    let (no_chunks, flags) =
                        ([[0xff, 0, 0]; 4].concat(), DESTINATION_PORTS.to_ne_bytes());
                    extension(
                        "sctp",
                        0,
                        292,
                        &[(0, &ports), (268, &no_chunks), (284, &flags)],
                    )
                }
            }
        }
        (Test::Ports(ports), false) if ports.len() <= MULTIPORT_LIMIT => {
            const DESTINATION: u8 = 1;
            let list: Vec<_> = ports.iter().copied().flat_map(short).collect();
            let head = [DESTINATION, ports.len() as u8];
            extension("multiport", 1, 48, &[(0, &head), (2, &list)])
        }
        (Test::Established, false) => flow_in_states(ESTABLISHED_OR_RELATED),
        (Test::Redirected, false) => flow_in_states(STATE_DNAT),
        (Test::FromHost, negated) => {
            let flags = u32::from(negated).to_ne_bytes();
            extension("addrtype", 1, 8, &[(0, &local), (4, &flags)])
        }
        (Test::ToHost, false) => extension("addrtype", 1, 8, &[(2, &local)]),
        (Test::Mark(bits), false) => {
            extension("mark", 1, 12, &[(0, &[bits.to_ne_bytes(); 2].concat())])
        }
        _ => return None,
    })
}

fn target_extension(target: &Target, family: Family) -> Option<Extension> {
    Some(match (target, family) {
        (Target::Masquerade, Family::V4) => {
            extension("MASQUERADE", 0, 20, &[(0, &1_u32.to_ne_bytes())])
        }
        (Target::Masquerade, Family::V6) => extension("MASQUERADE", 0, 40, &[]),
        (Target::Dnat(to), _) => {
            const ADDRESS_AND_PORT: u32 = 0b11;
            let (address, port) = (octets(to.ip()), to.port().to_be_bytes());
            let flags = ADDRESS_AND_PORT.to_ne_bytes();
            let mut fields = vec![(0, flags.as_slice())];
            fields.extend(NAT_ADDRESSES.map(|at| (at, address.as_slice())));
            fields.extend(NAT_PORTS.map(|at| (at, port.as_slice())));
            extension("DNAT", 2, 44, &fields)
        }
        (Target::Mark(bits), _) => {
            extension("MARK", 2, 8, &[(0, &[bits.to_ne_bytes(); 2].concat())])
        }
        _ => return None,
    })
}

fn native_match(one: &Match, family: Family) -> Option<nft::Match> {
    let link = |field, name: &str| match name.strip_suffix('+') {
        // iptables takes that for a wildcard.
        Some(_) => None,
        None => Some(nft::Match::equal(field, name.as_bytes())),
    };
    let test = match &one.test {
        Test::Source(network) => nft::Match::within(Field::Source(family), *network),
        Test::Destination(network) => nft::Match::within(Field::Destination(family), *network),
        Test::Input(name) => link(Field::InputName, name)?,
        Test::Output(name) => link(Field::OutputName, name)?,
        Test::Protocol(protocol) => nft::Match::equal(Field::Protocol, &[protocol.number()]),
        _ => return None,
    };
    Some(if one.negated { !test } else { test })
}

/// The test that a native match makes, and whether it is negated.
fn read_native(native: &nft::Match) -> Option<(Test, bool)> {
    let value = native.value.as_slice();
    let states = u32::from(ESTABLISHED_OR_RELATED).to_ne_bytes();
    let is_local = value == nft::Match::is_local(native.field).value;
    let test = match native.field {
        Field::Source(_) => Test::Source(native.subnet()?),
        Field::Destination(_) => Test::Destination(native.subnet()?),
        Field::FlowState if *native == nft::Match::has_any(Field::FlowState, &states) => {
            return Some((Test::Established, false));
        }
        Field::FlowStatus
            if *native == nft::Match::has_any(Field::FlowStatus, &STATUS_DNAT.to_ne_bytes()) =>
        {
            return Some((Test::Redirected, false));
        }
        Field::Mark if native.mask == value => {
            Test::Mark(u32::from_ne_bytes(*value.first_chunk()?))
        }
        Field::InputName | Field::OutputName => {
            let name = Attributes::c_string(value) + if native.is_exact() { "" } else { "+" };
            match native.field {
                Field::InputName => Test::Input(name),
                _ => Test::Output(name),
            }
        }
        _ if !native.is_exact() => return None,
        Field::Protocol => Test::Protocol(Protocol::from_number(*value.first()?)?),
        Field::DestinationPort => Test::Port(u16::from_be_bytes(*value.first_chunk()?)),
        Field::SourceType if is_local => Test::FromHost,
        Field::DestinationType if is_local => Test::ToHost,
        _ => return None,
    };
    Some((test, native.negated))
}

fn bytes_at<const N: usize>(extension: &Extension, offset: usize) -> Option<[u8; N]> {
    extension.info.get(offset..)?.first_chunk().copied()
}

/// Reads what the extension seems to say, and believes it only if we would encode that the same.
fn read_match(actual: &Extension) -> Option<Match> {
    let short = |offset| bytes_at(actual, offset).map(u16::from_ne_bytes);
    let protocol = Protocol::from_name(&actual.name);
    let test = match actual.name.as_str() {
        "tcp" | "udp" => Test::Port(short(4)?),
        "sctp" => Test::Port(short(0)?),
        "multiport" => {
            let [count] = bytes_at(actual, 1)?;
            let ports = (0..usize::from(count)).map(|number| short(2 + 2 * number));
            Test::Ports(ports.collect::<Option<_>>()?)
        }
        "conntrack" if short(STATES_AT)? == STATE_DNAT => Test::Redirected,
        "conntrack" => Test::Established,
        "addrtype" if short(0)? != 0 => Test::FromHost,
        "addrtype" => Test::ToHost,
        "mark" => Test::Mark(u32::from_ne_bytes(bytes_at(actual, 0)?)),
        _ => return None,
    };
    let candidates = [false, true].map(|negated| Match {
        test: test.clone(),
        negated,
    });
    (candidates.into_iter()).find(|one| match_extension(one, protocol).as_ref() == Some(actual))
}

/// Likewise.
fn read_target(actual: &Extension, family: Family) -> Option<Target> {
    let target = match actual.name.as_str() {
        "MASQUERADE" => Target::Masquerade,
        "MARK" => Target::Mark(u32::from_ne_bytes(bytes_at(actual, 0)?)),
        "DNAT" => {
            let ([address, _], [port, _]) = (NAT_ADDRESSES, NAT_PORTS);
            let address = actual.info.get(address..address + family.pick(4, 16))?;
            let port = u16::from_be_bytes(bytes_at(actual, port)?);
            Target::Dnat(SocketAddr::new(address_from(address)?, port))
        }
        _ => return None,
    };
    let mut wanted = target_extension(&target, family)?;
    if (actual.name.as_str(), actual.revision) == ("DNAT", 1) {
        // Before Linux 4.18, the same without its last member.
        wanted.revision = actual.revision;
        wanted.info.truncate(40);
    }
    (wanted == *actual).then_some(target)
}

impl Rule {
    /// `None` if only the program can encode it.
    pub(super) fn to_steps(&self, family: Family) -> Option<nft::Rule> {
        let (basic, extended) = self.basic_and_extended_matches();
        let mut steps = Vec::new();
        for one in basic {
            steps.push(Step::Match(native_match(one, family)?));
        }
        // In our own chains a comment names an owner. `nft` keeps only its own kind when it saves them.
        let is_native = self.chain.starts_with("HOLDFAST-");
        if !self.comment.is_empty() && !is_native {
            steps.push(Step::ExtensionMatch(comment(&self.comment)));
        }
        for one in extended {
            steps.push(Step::ExtensionMatch(match_extension(one, self.protocol())?));
        }
        steps.push(Step::Count);
        steps.extend(match &self.target {
            Target::None => None,
            Target::Accept => Some(Step::Verdict(Verdict::Accept)),
            Target::Drop => Some(Step::Verdict(Verdict::Drop)),
            Target::Return => Some(Step::Verdict(Verdict::Return)),
            Target::Jump(chain) => Some(Step::Verdict(Verdict::Jump(chain.clone()))),
            Target::Goto(chain) => Some(Step::Verdict(Verdict::Goto(chain.clone()))),
            other => Some(Step::ExtensionTarget(target_extension(other, family)?)),
        });
        Some(nft::Rule {
            comment: if is_native {
                self.comment.clone()
            } else {
                String::new()
            },
            steps,
        })
    }

    pub(super) fn from_steps(chain: &str, stored: nft::Rule, family: Family) -> Self {
        let unknown = |what: &str| Test::Other(vec![format!("[{what}]")]);
        let mut rule = Self::new(chain).commented(stored.comment);
        for step in stored.steps {
            rule = match step {
                Step::Match(native) => match read_native(&native) {
                    Some((test, negated)) => rule.with(test, negated),
                    None => rule.when(unknown("match")),
                },
                Step::ExtensionMatch(actual)
                    if actual.name == "comment" && rule.comment.is_empty() =>
                {
                    rule.commented(Attributes::c_string(&actual.info))
                }
                Step::ExtensionMatch(actual) => match read_match(&actual) {
                    Some(Match { test, negated }) => rule.with(test, negated),
                    None => rule.when(unknown(&actual.name)),
                },
                Step::ExtensionTarget(actual) => rule.then(
                    read_target(&actual, family)
                        .unwrap_or(Target::Other(vec!["-j".into(), actual.name])),
                ),
                Step::Verdict(Verdict::Accept) => rule.then(Target::Accept),
                Step::Verdict(Verdict::Drop) => rule.then(Target::Drop),
                Step::Verdict(Verdict::Return) => rule.then(Target::Return),
                Step::Verdict(Verdict::Jump(chain)) => rule.then(Target::Jump(chain)),
                Step::Verdict(Verdict::Goto(chain)) => rule.then(Target::Goto(chain)),
                Step::Masquerade => rule.then(Target::Masquerade),
                Step::DnatTo(address, port) => rule.then(Target::Dnat((address, port).into())),
                Step::SetMark(bits) => rule.then(Target::Mark(bits)),
                Step::Count => rule,
                Step::Other(name) => rule.when(unknown(&name)),
                Step::Lookup { .. }
                | Step::Dispatch { .. }
                | Step::Dnat { .. }
                | Step::Limit(_)
                | Step::Trace
                | Step::LabelFlow(_) => rule.when(unknown("native")),
            };
        }
        rule
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_rule_is_read_back_as_it_was_written() {
        for (family, line) in [
            (
                Family::V4,
                "-A X -d 10.1.0.2/32 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
            ),
            (
                Family::V4,
                "-A X -i br ! -o br -m comment --comment \"a b\" -j Y",
            ),
            (Family::V4, "-A X -m conntrack --ctstate DNAT -j ACCEPT"),
            (Family::V4, "-A X ! -d 224.0.0.0/4 -j MASQUERADE"),
            (
                Family::V6,
                "-A X -p sctp -m sctp --dport 80 -j DNAT --to-destination [fd00::2]:8",
            ),
            (
                Family::V4,
                "-A X -p udp -m udp --dport 53 -m addrtype ! --src-type LOCAL -j RETURN",
            ),
            (
                Family::V6,
                "-A X -p tcp -m multiport --dports 1,2 -m addrtype --dst-type LOCAL",
            ),
            (
                Family::V4,
                "-A X -m mark --mark 0x2000/0x2000 -j MARK --set-xmark 0x1/0x1",
            ),
        ] {
            let rule = Rule::parse(line).unwrap();
            let stored = rule.to_steps(family).unwrap();
            assert_eq!(Rule::from_steps("X", stored, family), rule);
        }
    }

    #[test]
    fn an_extension_with_any_other_bit_set_is_not_taken_for_ours() {
        let established = Match {
            test: Test::Established,
            negated: false,
        };
        let ours = match_extension(&established, None).unwrap();
        assert_eq!(read_match(&ours), Some(established));
        for byte in 0..ours.info.len() {
            let mut other = ours.clone();
            other.info[byte] ^= 0x10;
            assert_eq!(read_match(&other), None, "byte {byte}");
        }
    }

    #[test]
    fn conditions_are_left_to_the_program() {
        let rule = Rule::new("X").when(Test::Other(vec!["-s".into(), "example.test".into()]));
        assert!(rule.to_steps(Family::V4).is_none());
    }
}
