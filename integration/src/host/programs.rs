//! The programs on a host's `PATH`, and the plugins on its `CNI_PATH`.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{BIN_DIR, CNI_PATH, FOREIGN_IPAM, Flavour, Host, HostOptions, Plugins, SETTINGS_FILE};
use crate::tools::{self, Tool};
use crate::{Missing, Node, product};

/// What every host has.
pub(super) struct Programs {
    /// The first has iptables.
    tools: Vec<Tool>,
    links: Vec<(PathBuf, PathBuf)>,
}

impl Programs {
    pub fn find(options: &HostOptions) -> Result<Self, Missing> {
        let plugin = |dir: &Path, name: &str| (dir.join(name), Path::new(CNI_PATH).join(name));
        let links = match options.plugins {
            Plugins::Ours => {
                let dir = product::directory();
                let command = (dir.join("holdfast"), Path::new(BIN_DIR).join("holdfast"));
                let plugins = product::PLUGINS.map(|name| plugin(dir, name));
                plugins.into_iter().chain([command]).collect()
            }
            Plugins::Reference => {
                let dir = tools::reference_plugins()?;
                let entries = fs::read_dir(&dir).expect("listing the reference plugins");
                let names = entries.flatten().map(|entry| entry.file_name());
                names.map(|n| plugin(&dir, &n.to_string_lossy())).collect()
            }
            Plugins::None => Vec::new(),
        };
        let mut tools = options.debian.firewall()?;
        tools.push(tools::IPROUTE2.get()?);
        Ok(Self { tools, links })
    }

    pub fn install(mut self, node: &Node, options: &HostOptions) {
        let dirs = [BIN_DIR.into()].into_iter().chain(tools::search_path());
        let path = env::join_paths(dirs).expect("a PATH that was split can be joined");
        // The real machine may have settings of its own.
        let settings = ("HOLDFAST_CONFIG".into(), SETTINGS_FILE.into());
        let environment = [("PATH".into(), path), settings]
            .into_iter()
            .chain(options.env.clone());
        node.environment.lock().unwrap().extend(environment);

        for flavour in Flavour::ALL {
            let name = flavour.name();
            let binary = self.tools[0].program(&format!("xtables-{name}-multi"));
            let plain = (flavour == options.flavour).then(String::new);
            for infix in plain.into_iter().chain([format!("-{name}")]) {
                for family in ["iptables", "ip6tables"] {
                    for suffix in ["", "-save", "-restore"] {
                        let link = format!("{BIN_DIR}/{family}{infix}{suffix}");
                        self.links.push((binary.to_owned(), link.into()));
                    }
                }
            }
        }
        link_all(node, self.links);
        for tool in &self.tools {
            add_tool(node, tool);
        }
    }
}

impl Host {
    /// Puts a tool's programs on the host's `PATH`.
    pub fn add_tool(&self, tool: &Tool) {
        add_tool(self, tool);
    }

    /// Sets a variable for every program that starts from now on.
    pub fn set_env(&self, key: impl Into<OsString>, value: impl Into<OsString>) {
        let mut environment = self.environment.lock().unwrap();
        environment.insert(key.into(), value.into());
    }

    pub fn unset_env(&self, key: impl Into<OsString>) {
        self.environment.lock().unwrap().remove(&key.into());
    }

    /// Puts the named plugins from `dir` on `CNI_PATH`, each replaced atomically.
    pub fn install_plugins(&self, dir: &Path, names: &[&str]) {
        let link = |name: &&str| (dir.join(name), Path::new(CNI_PATH).join(name));
        link_all(self, names.iter().map(link).collect());
    }

    /// Puts all of our plugins on `CNI_PATH`, and `holdfast` on `PATH`.
    pub fn install_ours(&self) {
        let dir = product::directory();
        self.install_plugins(dir, &product::PLUGINS);
        let command = (dir.join("holdfast"), Path::new(BIN_DIR).join("holdfast"));
        link_all(self, vec![command]);
    }

    /// Puts the last release's plugins on `CNI_PATH`.
    pub fn install_last_release(&self) -> Result<(), Missing> {
        self.install_release(&tools::last_release()?);
        Ok(())
    }

    /// Puts those of our plugins that `dir` has on `CNI_PATH`.
    pub fn install_release(&self, dir: &Path) {
        let mut names = product::PLUGINS.to_vec();
        names.retain(|name| dir.join(name).exists());
        self.install_plugins(dir, &names);
    }

    /// Puts the reference's `static` on `CNI_PATH` as [`FOREIGN_IPAM`].
    pub fn install_foreign_ipam(&self) -> Result<(), Missing> {
        let program = tools::reference_plugins()?.join("static");
        link_all(
            self,
            vec![(program, Path::new(CNI_PATH).join(FOREIGN_IPAM))],
        );
        Ok(())
    }

    /// Puts the named reference plugins on `CNI_PATH`.
    pub fn install_reference(&self, names: &[&str]) -> Result<(), Missing> {
        self.install_plugins(&tools::reference_plugins()?, names);
        Ok(())
    }

    /// Puts a shell script on `CNI_PATH` as the plugin `name`.
    pub fn install_script(&self, name: &str, script: &str) {
        self.write_script(&format!("{CNI_PATH}/{name}"), script);
    }

    /// Writes an executable shell script, in place of any file or link at `path`.
    pub fn write_script(&self, path: &str, script: &str) {
        // A file that this process wrote could still be open in another thread's fork,
        // and running it would then fail with ETXTBSY.
        let draft = format!("{path}.draft");
        self.write(&draft, format!("#!/bin/sh\n{script}\n"));
        self.sh(&format!(
            "cp {draft} {path}.new; chmod +x {path}.new; mv {path}.new {path}; rm {draft}"
        ));
    }
}

fn add_tool(node: &Node, tool: &Tool) {
    let link = |(name, path): (&str, &Path)| (path.to_owned(), Path::new(BIN_DIR).join(name));
    link_all(node, tool.programs().map(link).collect());
    let mut environment = node.environment.lock().unwrap();
    for (key, dirs) in tool.env() {
        let list = environment.entry(key.into()).or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(dirs);
    }
}

fn link_all(node: &Node, links: Vec<(PathBuf, PathBuf)>) {
    let linked = node.enter(|| {
        fs::create_dir_all(BIN_DIR)?;
        fs::create_dir_all(CNI_PATH)?;
        links.iter().try_for_each(|(target, link)| {
            let new = link.with_added_extension("new");
            symlink(target, &new)?;
            fs::rename(new, link)
        })
    });
    linked.expect("linking programs");
}
