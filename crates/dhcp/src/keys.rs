//! The keys under `ipam`, and the options that they make a client send.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cni::json::Field;
use cni::{Args, AttachmentId, Config, Invocation, Result};

use crate::packet::code;

pub(crate) const USUAL_SOCKET: &str = "/run/cni/dhcp.sock";

/// All that an option can hold.
const LONGEST_VALUE: usize = 255;

const NAMES: [(&str, u8); 6] = [
    ("dhcp-client-identifier", code::CLIENT_ID),
    ("host-name", 12),
    ("routers", code::ROUTERS),
    ("subnet-mask", code::SUBNET_MASK),
    ("user-class", 77),
    ("vendor-class-identifier", 60),
];

pub struct Keys {
    pub socket: PathBuf,
    /// The metric of the routes.
    pub(crate) priority: Option<u32>,
    options: BTreeMap<u8, Vec<u8>>,
}

impl Keys {
    pub fn read(config: &Config, args: &Args) -> Result<Self> {
        let ipam = config.get("ipam");
        ipam.get("daemonSocketPath").text()?;
        let mut options = BTreeMap::new();
        for (code, value) in ipam.get("provide").each(|item| provided(&item, args))? {
            options.extend(value.map(|value| (code, value)));
        }
        let items = ipam
            .get("request")
            .each(|item| Ok((option(&item)?, item.get("skipDefault").flag()?)))?;
        let has_defaults = !items.iter().any(|&(_, skips_defaults)| skips_defaults);
        let defaults = [code::ROUTERS, code::SUBNET_MASK]
            .into_iter()
            .filter(|_| has_defaults);
        for code in items.iter().filter_map(|&(code, _)| code).chain(defaults) {
            let requested = options.entry(code::REQUEST_LIST).or_default();
            if !requested.contains(&code) {
                requested.push(code);
            }
        }
        Ok(Self {
            socket: Self::socket(config),
            priority: ipam.get("priority").positive()?,
            options,
        })
    }

    pub(crate) fn of(call: &Invocation) -> Result<Self> {
        Self::read(&call.config()?, &Args(call.args.clone()))
    }

    /// DEL must not fail over a bad key.
    pub fn socket(config: &Config) -> PathBuf {
        let named = config.get("ipam").get("daemonSocketPath").text();
        named.ok().flatten().unwrap_or(USUAL_SOCKET).into()
    }

    /// Servers have leases and reservations under the reference's client IDs, so ours are the same.
    pub(crate) fn options_for(&self, id: &AttachmentId) -> BTreeMap<u8, Vec<u8>> {
        let mut own = format!("\0{}/{}/{}", id.container, id.network, id.ifname).into_bytes();
        own.truncate(LONGEST_VALUE);
        let mut options = self.options.clone();
        options.entry(code::CLIENT_ID).or_insert(own);
        options
    }
}

fn option(item: &Field) -> Result<Option<u8>> {
    let names = NAMES.map(|(name, _)| name).join(", ");
    item.get("option").parsed(
        &format!("a number from 1 to 254, or one of {names}"),
        |text| {
            let named = NAMES
                .iter()
                .find(|&&(name, _)| name == text)
                .map(|&(_, code)| code);
            named
                .or(text.parse().ok())
                .filter(|code| (1..=254).contains(code))
        },
    )
}

/// An argument of the runtime's wins over the listed value.
fn provided(item: &Field, args: &Args) -> Result<(u8, Option<Vec<u8>>)> {
    const EXPECTED: &str = "at most 255 bytes";
    let code = option(item)?.ok_or_else(|| item.get("option").invalid("an option"))?;
    let fitting = |text: &str| (text.len() <= LONGEST_VALUE).then(|| text.as_bytes().to_vec());
    let listed = item.get("value").parsed(EXPECTED, fitting)?;
    let given = item
        .get("fromArg")
        .text()?
        .map(|key| args.parsed(key, EXPECTED, fitting));
    Ok((code, given.transpose()?.flatten().or(listed)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(ipam: &str, container: &str) -> Result<BTreeMap<u8, Vec<u8>>> {
        let config = Config::parse(format!(r#"{{"name": "net", "ipam": {ipam}}}"#).as_bytes())?;
        let id = AttachmentId::new("net", container, "eth0").unwrap();
        Ok(Keys::read(&config, &Args("POD=web-1".into()))?.options_for(&id))
    }

    #[test]
    fn by_default_it_sends_the_references_client_id_and_asks_for_a_router_and_a_mask() {
        let expected = [(55, vec![3, 1]), (61, b"\0web/net/eth0".to_vec())];
        assert_eq!(options("{}", "web").unwrap(), expected.into());
        assert_eq!(options("{}", &"a".repeat(300)).unwrap()[&61].len(), 255);
    }

    #[test]
    fn the_keys_add_options_and_replace_the_usual_ones() {
        let ipam = r#"{
            "request": [{"skipDefault": true}, {"option": "121"}, {"option": "subnet-mask"}, {"option": "1"}],
            "provide": [
                {"option": "host-name", "value": "listed", "fromArg": "POD"},
                {"option": "60", "value": "listed", "fromArg": "UNSET"},
                {"option": "dhcp-client-identifier", "value": "own"}
            ]
        }"#;
        let expected = [
            (12, &b"web-1"[..]),
            (55, &[121, 1]),
            (60, b"listed"),
            (61, b"own"),
        ];
        assert_eq!(
            options(ipam, "web").unwrap(),
            expected.map(|(code, value)| (code, value.to_vec())).into()
        );
    }

    #[test]
    fn a_bad_key_is_named() {
        let long = format!(
            r#"{{"provide": [{{"option": "12", "value": "{}"}}]}}"#,
            "a".repeat(256)
        );
        for (ipam, start) in [
            (
                r#"{"request": [{"option": "ntp"}]}"#,
                "ipam.request[0].option is \"ntp\"",
            ),
            (
                r#"{"provide": [{"option": "255"}]}"#,
                "ipam.provide[0].option is \"255\"",
            ),
            (&long, "ipam.provide[0].value is"),
        ] {
            assert!(
                options(ipam, "web").unwrap_err().message.starts_with(start),
                "{start}"
            );
        }
    }
}
