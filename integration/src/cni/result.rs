//! What plugins answer.

use std::fmt;
use std::net::IpAddr;
use std::process::Output;

use serde_json::{Value, json};

/// The result of an ADD, as its JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct CniResult(pub Value);

impl CniResult {
    /// The container's addresses, from a result of any version.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.each_ip(|ip| ip.get("address").or(ip.get("ip")))
    }

    pub fn gateways(&self) -> Vec<IpAddr> {
        self.each_ip(|ip| ip.get("gateway"))
    }

    #[track_caller]
    pub fn ipv4(&self) -> IpAddr {
        let found = self.addresses().into_iter().find(IpAddr::is_ipv4);
        found.expect("an IPv4 address in the result")
    }

    #[track_caller]
    pub fn ipv6(&self) -> IpAddr {
        let found = self.addresses().into_iter().find(IpAddr::is_ipv6);
        found.expect("an IPv6 address in the result")
    }

    /// The MAC of the last interface inside the container.
    #[track_caller]
    pub fn mac(&self) -> &str {
        let mut interfaces = self.list("interfaces").iter();
        let inside = interfaces.rfind(|i| i["sandbox"].as_str().is_some_and(|s| !s.is_empty()));
        let mac = inside.and_then(|interface| interface["mac"].as_str());
        mac.expect("a container's interface in the result")
    }

    /// The name of the host's end of the veth.
    #[track_caller]
    pub fn host_veth(&self) -> &str {
        let interfaces = self.list("interfaces").iter();
        let mut names = interfaces.filter_map(|interface| interface["name"].as_str());
        let veth = names.find(|name| name.starts_with("veth"));
        veth.expect("a veth in the result")
    }

    fn list(&self, key: &str) -> &[Value] {
        self.0[key].as_array().map_or(&[], Vec::as_slice)
    }

    fn each_ip(&self, field: fn(&Value) -> Option<&Value>) -> Vec<IpAddr> {
        let ips = self
            .list("ips")
            .iter()
            .chain([&self.0["ip4"], &self.0["ip6"]]);
        let parse = |ip| field(ip)?.as_str()?.split('/').next()?.parse().ok();
        ips.filter_map(parse).collect()
    }

    /// libcni decodes a result and encodes it again, which fills in Go's zero values.
    pub(super) fn as_libcni_forwards_it(&self) -> Value {
        let mut result = self.0.clone();
        if matches!(
            result["cniVersion"].as_str(),
            Some("0.3.0" | "0.3.1" | "0.4.0")
        ) {
            let ips = result.get_mut("ips").and_then(Value::as_array_mut);
            for ip in ips.into_iter().flatten().filter_map(Value::as_object_mut) {
                ip.entry("version").or_insert(json!(""));
            }
            if result["dns"].is_null() {
                result["dns"] = json!({});
            }
        }
        result
    }
}

/// A plugin's failure.
#[derive(Clone, Debug, PartialEq)]
pub struct CniError {
    pub plugin: String,
    /// Zero if the plugin printed no CNI error, as when it crashed or was killed.
    pub code: u64,
    pub msg: String,
    pub details: String,
}

impl CniError {
    pub(super) fn read(plugin: &str, output: &Output) -> Self {
        let error: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let text = |key: &str| error[key].as_str().unwrap_or_default().to_owned();
        let lossy = String::from_utf8_lossy;
        let (code, msg, details) = match error["code"].as_u64() {
            Some(code) if output.status.code() == Some(1) => (code, text("msg"), text("details")),
            _ => {
                let printed = lossy(&output.stdout) + lossy(&output.stderr);
                (0, output.status.to_string(), printed.into_owned())
            }
        };
        let plugin = plugin.to_owned();
        Self {
            plugin,
            code,
            msg,
            details,
        }
    }

    /// Whether the message or the details contain `text`, in any case.
    pub fn mentions(&self, text: &str) -> bool {
        let whole = format!("{} {}", self.msg, self.details);
        whole.to_lowercase().contains(&text.to_lowercase())
    }

    #[track_caller]
    pub fn assert_mentions(&self, texts: &[&str]) {
        for text in texts {
            assert!(self.mentions(text), "no mention of {text:?} in: {self}");
        }
    }
}

impl fmt::Display for CniError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (code {}): {}", self.plugin, self.code, self.msg)?;
        if !self.details.is_empty() {
            write!(f, "; {}", self.details)?;
        }
        Ok(())
    }
}

impl std::error::Error for CniError {}
