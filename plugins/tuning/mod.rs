//! Changes the settings of a container's interface, and the sysctls of its network namespace.

mod sysctls;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use cni::json::Field;
use cni::{Args, CniResult, Code, Config, Result};
use model::{Definition, Edit, Facts, Hints, LinkId, LinkSetting, Overrides, Part, Plugin};

use self::sysctls::Sysctls;
use crate::interface;

pub const DEFINITION: Definition = Definition {
    name: "tuning",
    part: Part::Overrides,
    read: |config, args| Ok(Box::new(Tuning::read(config, args)?)),
    hints: |config| Hints {
        backup_directory: read_directory(config).ok(),
        ..Hints::of(config)
    },
};

pub const KEYS: &[&str] = &[
    "allmulti", "dataDir", "mac", "mtu", "promisc", "sysctl", "txQLen",
];

struct Tuning {
    settings: Vec<LinkSetting>,
    sysctls: Sysctls,
    backup_directory: PathBuf,
}

fn read_directory(config: &Config) -> Result<PathBuf> {
    let directory = config.get("dataDir").text()?;
    Ok(directory.unwrap_or("/run/cni/tuning").into())
}

impl Tuning {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        args.map_or(Ok(()), |args| args.refuse_unknown(&[]))?;
        let runtime = config.get("args").get("cni");
        let get = |key| -> Field {
            let field = runtime.get(key);
            if field.is_set() {
                field
            } else {
                config.get(key)
            }
        };
        let mac = (runtime.get("mac").mac()?).or(interface::read_mac(config, args)?);
        let settings = [
            mac.map(LinkSetting::Mac),
            (get("promisc").flag()?).then_some(LinkSetting::Promiscuous(true)),
            interface::read_mtu(&get("mtu"))?.map(LinkSetting::Mtu),
            get("allmulti").boolean()?.map(LinkSetting::AllMulticast),
            (get("txQLen").integer(0..=u32::MAX)?).map(LinkSetting::QueueLength),
        ];
        Ok(Self {
            settings: settings.into_iter().flatten().collect(),
            sysctls: Sysctls::read([config.get("sysctl"), runtime.get("sysctl")])?,
            backup_directory: read_directory(config)?,
        })
    }

    /// What the interface had before any entry of the list changed it.
    fn originals(&self, recorded: &[LinkSetting], facts: &Facts) -> Result<Vec<LinkSetting>> {
        if self.settings.is_empty() {
            return Ok(Vec::new());
        }
        let ifname = &facts.target.id.ifname;
        let link = facts.host.link(&LinkId::Container)?;
        let link = link.ok_or_else(|| {
            Code::OTHER.because(format_args!("the interface {ifname} is missing"))
        })?;
        let saved = facts.host.backup(&self.backup_directory)?;
        let original = |&wanted: &LinkSetting| {
            // If it is set already, the reference plugin may have done that.
            let present = wanted.on(&link);
            let saved = wanted.among(&saved).filter(|_| present == wanted);
            wanted.among(recorded).or(saved).unwrap_or(present)
        };
        Ok(self.settings.iter().map(original).collect())
    }
}

impl Plugin for Tuning {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        facts.require_previous()?;
        let recorded = facts.spec.overrides.clone().unwrap_or_default();
        let mut overrides = Overrides {
            backup_directory: self.backup_directory.clone(),
            ..Overrides::default()
        };
        overrides.add(Overrides {
            settings: self.settings.clone(),
            replaced: self.originals(&recorded.replaced, facts)?,
            sysctls: self.sysctls.plan(&recorded.sysctls, facts)?,
            ..Overrides::default()
        });
        let has_any = !overrides.settings.is_empty() || !overrides.sysctls.is_empty();
        Ok(Vec::from_iter(has_any.then_some(Edit::Override(overrides))))
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        let mut result = facts.require_previous()?.clone();
        let ifname = &facts.target.id.ifname;
        // The host may have a link of the same name.
        let is_placed = result.inside(ifname).is_some();
        if let Some(LinkSetting::Mac(mac)) = self.settings.first() {
            for one in &mut result.interfaces {
                if one.name == *ifname && one.sandbox.is_some() == is_placed {
                    one.mac = Some(mac.to_string());
                }
            }
        }
        Ok(result)
    }
}
