use cni::json::{self, Field};
use cni::{Code, Config, Invocation, Result, capabilities};
use serde_json::Value;

const NESTING_LIMIT: usize = 8;
const PLUGIN_LIMIT: usize = 64;

/// What the runtime gives every plugin of a list, and so `checkpoint` gives each of its own.
const HANDED_ON: [&str; 4] = [
    "cniVersion",
    "name",
    "cni.dev/valid-attachments",
    "cni.dev/attachments",
];

#[derive(Default)]
pub struct Checkpoint {
    /// Empty for a `checkpoint` that is last in its list.
    pub plugins: Vec<Invocation>,
    pub repair: bool,
    /// Capabilities of those plugins that `checkpoint` does not declare, and so cannot pass on.
    pub starved: Vec<String>,
}

impl Checkpoint {
    pub fn read(config: &Config) -> Result<Self> {
        let mut settings = Self::default();
        settings.gather(config, &config.root(), 1)?;
        Ok(settings)
    }

    /// A `checkpoint` inside another adds its plugins to the one chain.
    fn gather(&mut self, config: &Config, checkpoint: &Field, depth: usize) -> Result<()> {
        if depth > NESTING_LIMIT {
            let path = checkpoint.path();
            return Err(Code::INVALID_CONFIG.because(format_args!(
                "{path} nests checkpoint {depth} deep: the limit is {NESTING_LIMIT}"
            )));
        }
        self.repair |= checkpoint.get("repair").flag()?;
        let list = checkpoint.get("plugins");
        list.each(|plugin| {
            if plugin.get("type").text()? == Some("checkpoint") {
                return self.gather(config, &plugin, depth + 1);
            }
            if self.plugins.len() == PLUGIN_LIMIT {
                return Err(list.invalid(format_args!(
                    "no more than the limit of {PLUGIN_LIMIT} plugins"
                )));
            }
            let input = self.input_for(config, &plugin)?;
            self.plugins
                .push(Invocation::new(config, &plugin.get("type"), &input)?);
            Ok(())
        })
        .map(drop)
    }

    fn input_for(&mut self, config: &Config, plugin: &Field) -> Result<Value> {
        let root = config.root();
        let mut input = capabilities::grant(plugin, &root.get("runtimeConfig"))?;
        for key in HANDED_ON.into_iter().filter(|key| root.has(key)) {
            // A list of valid attachments that is `null` is an empty one, not an absent one.
            let unset = if key.starts_with("cni.dev/") {
                Value::Array(Vec::new())
            } else {
                Value::Null
            };
            json::set(
                &mut input,
                key,
                root.get(key).raw().cloned().unwrap_or(unset),
            );
        }
        if let Some(args) = root
            .get("args")
            .raw()
            .filter(|_| !plugin.get("args").is_set())
        {
            json::set(&mut input, "args", args.clone());
        }
        let withheld = capabilities::withheld(plugin, &root)?;
        self.starved.extend(withheld.into_iter().map(String::from));
        Ok(input)
    }
}
