//! What the tests of this binary share.

pub mod reference;
pub mod snapshot;

use std::net::IpAddr;
use std::ops::Deref;

use holdfast_integration::*;
use serde_json::{Value, json};

pub use holdfast_integration::daemons::Daemon;

pub const SUBNET_V4: &str = "10.1.0.0/24";
pub const SUBNET_V6: &str = "fd00:1::/64";

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The whole chain on the bridge `net`, at a version that every reference release takes.
pub fn ipv4_network() -> Network {
    Network::bridged("net", &[SUBNET_V4]).at_version("1.0.0")
}

pub fn dual_network() -> Network {
    Network::bridged("net", &[SUBNET_V4, SUBNET_V6]).at_version("1.0.0")
}

/// A bridge with no IPAM.
pub fn layer2_network() -> Network {
    Network::new("net", "1.0.0", [json!({"type": "bridge", "bridge": "net"})])
}

pub trait Settings {
    /// Sets each key of an object on the plugin of type `kind`. Dots lead into objects.
    fn with(self, kind: &str, settings: Value) -> Self;
}

impl Settings for Network {
    fn with(self, kind: &str, settings: Value) -> Self {
        let settings = settings.as_object().unwrap().iter();
        settings.fold(self, |network, (key, value)| {
            network.set(kind, key, value.clone())
        })
    }
}

/// An attached container that serves port 80. It is also a [`Node`].
pub struct Running {
    pub container: Container,
    pub attachment: Attachment,
}

impl Running {
    pub fn ipv4(&self) -> IpAddr {
        self.attachment.added().ipv4()
    }

    pub fn ipv6(&self) -> IpAddr {
        self.attachment.added().ipv6()
    }

    pub fn veth(&self) -> &str {
        self.attachment.added().host_veth()
    }

    /// Ends the container with no DEL.
    pub fn kill(self) -> Attachment {
        self.container.destroy();
        self.attachment
    }
}

impl Deref for Running {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.container
    }
}

pub trait Scenario {
    fn start(&self, attachment: Attachment) -> Running;

    /// Starts a container that publishes nothing.
    #[track_caller]
    fn start_on(&self, network: &Network, id: &str) -> Running {
        self.start(Attachment::new(network, id))
    }

    /// Starts the container `web`, with its port 80 published as 8080.
    #[track_caller]
    fn start_web(&self, network: &Network) -> Running {
        self.start(Attachment::new(network, "web").port(8080, 80))
    }

    /// Runs CHECK with repair on.
    fn repair(&self, attachment: &Attachment) -> Result<(), CniError>;

    /// Asserts that CHECK passes, fails after `damage` and mentions `word`, and passes again
    /// after a repair: first by CHECK, then by `holdfast`, which has only the journal.
    fn assert_mends(&self, running: &Running, word: &str, damage: impl Fn());

    /// Likewise for a change inside the container, which only `holdfast repair ID` undoes.
    fn assert_restores(&self, running: &Running, word: &str, script: &str);

    /// Asserts that ADD fails and mentions `words`, and that the runtime's DEL then succeeds.
    fn assert_refuses(&self, attachment: Attachment, words: &[&str]);

    /// Asserts that a DEL with only their identities leaves nothing of these containers.
    fn assert_removes(&self, containers: &[&Running]);
}

impl Scenario for Host {
    #[track_caller]
    fn start(&self, attachment: Attachment) -> Running {
        let container = self.container(&attachment.id);
        container.serve(80);
        Running {
            container,
            attachment: self.attach(attachment),
        }
    }

    fn repair(&self, attachment: &Attachment) -> Result<(), CniError> {
        self.check_with(attachment, |call: &Call| {
            call.clone().with_env("HOLDFAST_REPAIR", "always").output()
        })
    }

    #[track_caller]
    fn assert_mends(&self, running: &Running, word: &str, damage: impl Fn()) {
        let attachment = &running.attachment;
        self.check(attachment).expect("CHECK before the damage");
        damage();
        let complaint = self.check(attachment).expect_err("CHECK after the damage");
        complaint.assert_mentions(&[word]);
        self.repair(attachment).expect("CHECK with repair");
        self.check(attachment).expect("CHECK after the repair");
        damage();
        self.sh(&format!("exec holdfast repair {}", attachment.id));
        self.check(attachment)
            .expect("CHECK after `holdfast repair`");
    }

    #[track_caller]
    fn assert_restores(&self, running: &Running, word: &str, script: &str) {
        let attachment = &running.attachment;
        self.check(attachment).expect("CHECK before the change");
        running.sh(script);
        let complaint = self.repair(attachment).expect_err("CHECK with repair");
        complaint.assert_mentions(&[word]);
        self.sh(&format!("exec holdfast repair {}", attachment.id));
        self.check(attachment)
            .expect("CHECK after `holdfast repair`");
    }

    #[track_caller]
    fn assert_refuses(&self, mut attachment: Attachment, words: &[&str]) {
        let container = self.container(&attachment.id);
        let before = self.leftovers();
        match self.add(&mut attachment) {
            Ok(_) => panic!("ADD should have refused {words:?} in {attachment:?}"),
            Err(refusal) => {
                assert_ne!(refusal.code, 0, "{refusal}");
                refusal.assert_mentions(words);
            }
        }
        if let Err(error) = self.del(&attachment) {
            panic!("DEL after the refusal of {words:?}: {error}");
        }
        assert_eq!(self.leftovers(), before, "after the refusal of {words:?}");
        container.destroy();
    }

    #[track_caller]
    fn assert_removes(&self, containers: &[&Running]) {
        for running in containers {
            self.del(&running.attachment.bare()).expect("DEL");
        }
        self.assert_clean();
    }
}

/// Whether `ip link` shows this flag on the link.
pub fn has_flag(node: &Node, link: &str, flag: &str) -> bool {
    let flags = &node.link(link).unwrap()["flags"];
    flags.as_array().unwrap().contains(&json!(flag))
}
