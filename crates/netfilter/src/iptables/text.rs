//! Rules in the words of `iptables-save` and `iptables-restore`.

use std::fmt;

use super::rule::Match;
use super::{Rule, Target, Test};
use crate::Protocol;

fn split(line: &str) -> Vec<String> {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let (mut characters, mut quoted) = (line.chars(), false);
    while let Some(character) = characters.next() {
        match character {
            ' ' if !quoted => words.extend(word.take()),
            '"' => {
                quoted = !quoted;
                word.get_or_insert_default();
            }
            '\\' if quoted => word.get_or_insert_default().extend(characters.next()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.into_iter().chain(word).collect()
}

/// So that `iptables-restore` reads it as one word.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,:/![]".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    let escaped = word.replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", escaped.replace(char::is_control, "?"))
}

fn bits_in(text: &str) -> Option<u32> {
    let (value, mask) = text.split_once('/')?;
    let bits = u32::from_str_radix(value.strip_prefix("0x")?, 16).ok()?;
    (value == mask).then_some(bits)
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.into()).collect()
}

/// How many of `words` belong to the option that they start with.
fn phrase_length(words: &[&str]) -> usize {
    match words {
        ["-j" | "-g", ..] => words.len(),
        ["-m", "comment", "--comment", _, ..] => 4,
        ["-m", options @ ..] => {
            let is_next = |word: &&str| ["-m", "-j", "-g"].contains(word);
            1 + options.iter().position(is_next).unwrap_or(options.len())
        }
        ["!", "-s" | "-d" | "-i" | "-o" | "-p", _, ..] => 3,
        ["-s" | "-d" | "-i" | "-o" | "-p", _, ..] => 2,
        _ => 1,
    }
}

/// A match without any `!`.
fn test_in(words: &[&str]) -> Option<Test> {
    Some(match *words {
        ["-s", network] => Test::Source(network.parse().ok()?),
        ["-d", network] => Test::Destination(network.parse().ok()?),
        ["-i", link] => Test::Input(link.into()),
        ["-o", link] => Test::Output(link.into()),
        // Without /etc/protocols, iptables prints numbers.
        ["-p", name] => Test::Protocol(
            Protocol::from_name(name).or_else(|| Protocol::from_number(name.parse().ok()?))?,
        ),
        ["-m", "tcp" | "udp" | "sctp", "--dport", port] => Test::Port(port.parse().ok()?),
        ["-m", "multiport", "--dports", ports] => Test::Ports(
            ports
                .split(',')
                .map(|port| port.parse().ok())
                .collect::<Option<_>>()?,
        ),
        ["-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED"] => Test::Established,
        ["-m", "conntrack", "--ctstate", "DNAT"] => Test::Redirected,
        ["-m", "addrtype", "--src-type", "LOCAL"] => Test::FromHost,
        ["-m", "addrtype", "--dst-type", "LOCAL"] => Test::ToHost,
        ["-m", "mark", "--mark", bits] => Test::Mark(bits_in(bits)?),
        _ => return None,
    })
}

fn target_in(words: &[&str]) -> Option<Target> {
    Some(match *words {
        ["-j", "ACCEPT"] => Target::Accept,
        ["-j", "DROP"] => Target::Drop,
        ["-j", "RETURN"] => Target::Return,
        ["-j", "MASQUERADE"] => Target::Masquerade,
        ["-j", "DNAT", "--to-destination", to] => Target::Dnat(to.parse().ok()?),
        ["-j", "MARK", "--set-xmark", bits] => Target::Mark(bits_in(bits)?),
        ["-j", chain] => Target::Jump(chain.into()),
        ["-g", chain] => Target::Goto(chain.into()),
        _ => return None,
    })
}

impl Rule {
    /// Reads a line that starts with `-A`.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let words = split(line.strip_prefix("-A ")?);
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let (chain, mut rest) = words.split_first()?;
        let mut rule = Self::new(chain);
        while let Some((phrase, later)) = rest.split_at_checked(phrase_length(rest)) {
            rest = later;
            rule = match *phrase {
                ["-m", "comment", "--comment", comment] if rule.comment.is_empty() => {
                    rule.commented(comment)
                }
                ["-j" | "-g", ..] => {
                    rule.then(target_in(phrase).unwrap_or_else(|| Target::Other(owned(phrase))))
                }
                _ => {
                    let plain: Vec<_> = phrase.iter().copied().filter(|&one| one != "!").collect();
                    match test_in(&plain) {
                        Some(test) => rule.with(test, plain.len() < phrase.len()),
                        None => rule.when(Test::Other(owned(phrase))),
                    }
                }
            };
        }
        Some(rule)
    }

    fn words_of(&self, Match { test, negated }: &Match) -> Vec<String> {
        let protocol = self.protocol().map(|protocol| protocol.to_string());
        let (module, option, value) = match test {
            Test::Source(network) => (None, "-s", network.to_string()),
            Test::Destination(network) => (None, "-d", network.to_string()),
            Test::Input(link) => (None, "-i", link.clone()),
            Test::Output(link) => (None, "-o", link.clone()),
            Test::Protocol(protocol) => (None, "-p", protocol.to_string()),
            Test::Port(port) => (protocol.as_deref(), "--dport", port.to_string()),
            Test::Ports(ports) => {
                let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
                (Some("multiport"), "--dports", ports.join(","))
            }
            Test::Established => (Some("conntrack"), "--ctstate", "RELATED,ESTABLISHED".into()),
            Test::Redirected => (Some("conntrack"), "--ctstate", "DNAT".into()),
            Test::FromHost => (Some("addrtype"), "--src-type", "LOCAL".into()),
            Test::ToHost => (Some("addrtype"), "--dst-type", "LOCAL".into()),
            Test::Mark(bits) => (Some("mark"), "--mark", format!("{bits:#x}/{bits:#x}")),
            Test::Other(words) => return words.clone(),
        };
        let module = module.into_iter().flat_map(|module| ["-m", module]);
        let words = module.chain(negated.then_some("!")).chain([option, &value]);
        words.map(String::from).collect()
    }

    /// The words after the chain.
    pub(super) fn specification(&self) -> String {
        let (basic, extended) = self.basic_and_extended_matches();
        let mut words: Vec<_> = basic.iter().flat_map(|one| self.words_of(one)).collect();
        if !self.comment.is_empty() {
            words.extend(owned(&["-m", "comment", "--comment", &self.comment]));
        }
        words.extend(extended.iter().flat_map(|one| self.words_of(one)));
        words.extend(match &self.target {
            Target::None => Vec::new(),
            Target::Accept => owned(&["-j", "ACCEPT"]),
            Target::Drop => owned(&["-j", "DROP"]),
            Target::Return => owned(&["-j", "RETURN"]),
            Target::Jump(chain) => owned(&["-j", chain]),
            Target::Goto(chain) => owned(&["-g", chain]),
            Target::Masquerade => owned(&["-j", "MASQUERADE"]),
            Target::Dnat(to) => owned(&["-j", "DNAT", "--to-destination", &to.to_string()]),
            Target::Mark(bits) => {
                owned(&["-j", "MARK", "--set-xmark", &format!("{bits:#x}/{bits:#x}")])
            }
            Target::Other(words) => words.clone(),
        });
        Vec::from_iter(words.iter().map(|word| quote(word))).join(" ")
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "-A {} {}", self.chain, self.specification())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Rule {
        Rule::parse(line).unwrap()
    }

    #[test]
    fn any_comment_stays_one_word_on_one_line() {
        for comment in [r#"name: "a\" -j ACCEPT' "#, "-j", "!"] {
            let rule = Rule::new("X").commented(comment).then(Target::Drop);
            assert_eq!(parse(&rule.to_string()), rule);
        }
        let rule = Rule::new("X").commented("a\nCOMMIT");
        assert_eq!(rule.to_string().lines().count(), 1);
    }

    #[test]
    fn a_saved_rule_is_printed_as_it_was_read() {
        for line in [
            "-A X -d 10.1.0.2/32 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
            "-A X -i br ! -o br -m comment --comment \"a b\" -j Y",
            "-A X -p sctp -m sctp --dport 80 -j DNAT --to-destination [fd00::2]:8",
            "-A X -p tcp -m comment --comment a -m multiport --dports 1,2 -g Y",
            "-A X -m addrtype ! --src-type LOCAL -j MARK --set-xmark 0x2000/0x2000",
            "-A X -m limit --limit 3/min -j LOG --log-prefix \"a \"",
        ] {
            assert_eq!(parse(line).to_string(), line);
        }
    }

    #[test]
    fn rules_that_name_the_same_things_need_not_act_alike() {
        let inbound = parse("-A X -d 10.1.0.0/24 -o br -j ACCEPT");
        assert!(inbound.acts_like(&parse(
            "-A X -d 10.1.0.0/24 -o br -m comment --comment mine -j ACCEPT"
        )));
        for other in [
            "-A X -s 10.1.0.0/24 -i br -j ACCEPT",
            "-A X -d 10.1.0.0/16 -o br -j ACCEPT",
            "-A X -d 10.1.0.0/24 ! -o br -j ACCEPT",
            "-A X -d 10.1.0.0/24 -o br -m limit --limit 1/sec -j ACCEPT",
            "-A X -d 10.1.0.0/24 -o br -g ACCEPT",
        ] {
            assert!(!inbound.acts_like(&parse(other)), "{other}");
        }
    }

    #[test]
    fn a_negated_address_is_not_what_a_rule_is_about() {
        assert_eq!(parse("-A X ! -s 10.1.0.2/32 -j ACCEPT").subject(), None);
    }
}
