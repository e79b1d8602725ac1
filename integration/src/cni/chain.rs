//! Runs a list of plugins as libcni does. Every verb stops at the first error.

use serde_json::{Value, json};

use super::{Attachment, Call, CniError, CniResult, Launcher, Network, Verb};
use crate::Host;

impl Host {
    /// Runs ADD, and keeps the result in the attachment.
    pub fn add(&self, attachment: &mut Attachment) -> Result<CniResult, CniError> {
        self.add_with(attachment, Call::output)
    }

    pub fn check(&self, attachment: &Attachment) -> Result<(), CniError> {
        self.check_with(attachment, Call::output)
    }

    /// Runs DEL, last plugin first.
    pub fn del(&self, attachment: &Attachment) -> Result<(), CniError> {
        self.del_with(attachment, Call::output)
    }

    /// Runs GC with a list of the attachments that are valid, or with no list at all.
    pub fn gc(&self, network: &Network, valid: Option<&[&Attachment]>) -> Result<(), CniError> {
        self.gc_with(network, valid, Call::output)
    }

    pub fn status(&self, network: &Network) -> Result<(), CniError> {
        let plugins = network.plugins().iter();
        let calls = plugins.map(|p| self.plain_call(kind(p), Verb::Status, &network.config_of(p)));
        self.run_all(calls, Call::output)
    }

    /// Runs an ADD that must succeed, and returns the attachment with its result.
    #[track_caller]
    pub fn attach(&self, mut attachment: Attachment) -> Attachment {
        if let Err(error) = self.add(&mut attachment) {
            panic!("ADD of {}: {error}", attachment.id);
        }
        attachment
    }

    pub fn add_with(
        &self,
        attachment: &mut Attachment,
        mut launch: impl Launcher,
    ) -> Result<CniResult, CniError> {
        let result = self.enter(|| {
            let mut plugins = attachment.network.plugins().iter();
            plugins.try_fold(None, |previous, plugin| {
                let call = self.link_of_chain(Verb::Add, attachment, plugin, previous.as_ref());
                Ok(Some(CniResult(call.interpret(&launch(&call))?)))
            })
        })?;
        attachment.result = result;
        Ok(attachment.added().clone())
    }

    pub fn check_with(
        &self,
        attachment: &Attachment,
        launch: impl Launcher,
    ) -> Result<(), CniError> {
        let plugins = attachment.network.plugins().iter();
        let calls = plugins.map(|plugin| self.call_of(plugin, Verb::Check, attachment));
        self.run_all(calls, launch)
    }

    pub fn del_with(&self, attachment: &Attachment, launch: impl Launcher) -> Result<(), CniError> {
        let plugins = attachment.network.plugins().iter().rev();
        let calls = plugins.map(|plugin| self.call_of(plugin, Verb::Del, attachment));
        self.run_all(calls, launch)
    }

    pub fn gc_with(
        &self,
        network: &Network,
        valid: Option<&[&Attachment]>,
        launch: impl Launcher,
    ) -> Result<(), CniError> {
        let calls = network.plugins().iter().map(|plugin| {
            let mut config = network.config_of(plugin);
            if let Some(valid) = valid {
                let identity = |a: &&Attachment| json!({"containerID": a.id, "ifname": a.ifname});
                config["cni.dev/valid-attachments"] = valid.iter().map(identity).collect();
            }
            self.plain_call(kind(plugin), Verb::Gc, &config)
        });
        self.run_all(calls, launch)
    }

    /// The call to the one plugin of this type in the attachment's list, to change or to
    /// [run](Host::run). Its `prevResult` is the attachment's result, if there is one.
    #[track_caller]
    pub fn call(&self, plugin: &str, verb: Verb, attachment: &Attachment) -> Call {
        let mut plugins = attachment.network.plugins().iter();
        let entry = plugins.find(|entry| kind(entry) == plugin);
        self.call_of(entry.expect("a plugin of the list"), verb, attachment)
    }

    fn call_of(&self, plugin: &Value, verb: Verb, attachment: &Attachment) -> Call {
        let is_withheld = verb == Verb::Del && attachment.network.version() < "0.4.0";
        let previous = attachment.result.as_ref().filter(|_| !is_withheld);
        self.link_of_chain(verb, attachment, plugin, previous)
    }

    fn link_of_chain(
        &self,
        verb: Verb,
        attachment: &Attachment,
        plugin: &Value,
        previous: Option<&CniResult>,
    ) -> Call {
        self.plain_call(kind(plugin), verb, &attachment.config_of(plugin, previous))
            .with_env("CNI_CONTAINERID", &attachment.id)
            .with_env("CNI_IFNAME", &attachment.ifname)
            .with_env("CNI_NETNS", &attachment.netns)
            .with_env("CNI_ARGS", attachment.args_for(verb))
    }

    fn run_all(
        &self,
        mut calls: impl Iterator<Item = Call> + Send,
        mut launch: impl Launcher,
    ) -> Result<(), CniError> {
        self.enter(|| calls.try_for_each(|call| call.interpret(&launch(&call)).map(drop)))
    }
}

fn kind(plugin: &Value) -> &str {
    plugin["type"].as_str().expect("a plugin has a type")
}
