use std::collections::HashSet;

use cni::json::Field;
use cni::{Code, Config, Result};
use model::BackendKind;
use netfilter::{ChainName, Mapping, MasqueradeMark, Protocol, Snat};

/// Every port on both TCP and UDP, and a little more.
const MAPPING_LIMIT: usize = 131_072;
const DEFAULT_MARK_BIT: u8 = 13;

pub struct Portmap {
    pub backend: Option<BackendKind>,
    pub mappings: Vec<Mapping>,
    pub snat: Snat,
    pub mark: MasqueradeMark,
    pub conditions_v4: Vec<String>,
    pub conditions_v6: Vec<String>,
}

impl Portmap {
    pub fn read(config: &Config) -> Result<Self> {
        let bit = config.get("markMasqBit");
        let chain = config.get("externalSetMarkChain");
        let mark = match (
            bit.integer(0..=31)?,
            chain.parsed(ChainName::RULE, ChainName::new)?,
        ) {
            (Some(_), Some(_)) => {
                return Err(bit.invalid("no value when externalSetMarkChain is set"));
            }
            (_, Some(chain)) => MasqueradeMark::Chain(chain),
            (bit, None) => MasqueradeMark::Bit(bit.unwrap_or(DEFAULT_MARK_BIT)),
        };
        let snat = match (config.get("snat").boolean()?, config.get("masqAll").flag()?) {
            (Some(false), _) => Snat::Never,
            (_, true) => Snat::Always,
            (_, false) => Snat::Hairpin,
        };
        let [v4, v6] = ["conditionsV4", "conditionsV6"].map(|key| config.get(key));
        let (conditions_v4, conditions_v6) = (read_conditions(&v4)?, read_conditions(&v6)?);

        let field = config.get("backend");
        let mut backend = field.choice(&BackendKind::NAMES)?;
        let needs = [
            (chain.is_set().then_some(BackendKind::Iptables), &chain),
            (language_of(&conditions_v4), &v4),
            (language_of(&conditions_v6), &v6),
        ];
        for (needed, setting) in needs
            .into_iter()
            .filter_map(|(needed, setting)| Some((needed?, setting)))
        {
            if *backend.get_or_insert(needed) != needed {
                let other = if needed == BackendKind::Iptables {
                    "nftables"
                } else {
                    "iptables"
                };
                return Err(setting.invalid(format_args!(
                    "a setting that suits the {other} backend, which the rest of the \
                     configuration asks for"
                )));
            }
        }
        // Only that back end marks packets, so only there can the bit have its effect.
        let backend = backend.or(bit.is_set().then_some(BackendKind::Iptables));
        Ok(Self {
            backend,
            mappings: read_mappings(&config.get("runtimeConfig").get("portMappings"))?,
            snat,
            mark,
            conditions_v4,
            conditions_v6,
        })
    }
}

fn read_conditions(field: &Field) -> Result<Vec<String>> {
    let words = field.texts()?;
    // Each would end the rule, or the line, in the middle.
    let ends_rule = |c: char| {
        c.is_control() || (language_of(&words) == Some(BackendKind::Nftables) && ";#".contains(c))
    };
    if words.iter().any(|word| word.contains(ends_rule)) {
        return Err(field.invalid("words of one match, without control characters, ';' or '#'"));
    }
    Ok(words)
}

fn language_of(conditions: &[String]) -> Option<BackendKind> {
    conditions.first().map(|word| {
        if word.starts_with(['-', '!']) {
            BackendKind::Iptables
        } else {
            BackendKind::Nftables
        }
    })
}

fn read_mappings(list: &Field) -> Result<Vec<Mapping>> {
    let count = list
        .raw()
        .and_then(|list| list.as_array())
        .map_or(0, Vec::len);
    if count > MAPPING_LIMIT {
        return Err(Code::INVALID_CONFIG.because(format_args!(
            "{} has {count} entries: the limit is {MAPPING_LIMIT}",
            list.path()
        )));
    }
    let mut taken = HashSet::new();
    let mappings = list.each(|entry| {
        let mut mapping = read_mapping(&entry)?;
        // As in the reference, the first mapping of a host port wins.
        Ok(mapping.take_free_ports(&mut taken).then_some(mapping))
    })?;
    Ok(mappings.into_iter().flatten().collect())
}

fn read_mapping(entry: &Field) -> Result<Mapping> {
    let port = |key| {
        let field = entry.get(key);
        field
            .integer(1..=u16::MAX)?
            .ok_or_else(|| field.invalid("a port from 1 to 65535"))
    };
    Ok(Mapping {
        protocol: entry
            .get("protocol")
            .choice(&Protocol::NAMES)?
            .unwrap_or(Protocol::Tcp),
        host_ip: entry.get("hostIP").address()?,
        host_port: port("hostPort")?,
        container_port: port("containerPort")?,
    })
}
