//! Reads any bytes as the settings file. That must not panic, and whatever is wrong with the file,
//! a running container's list must still be read.
#![no_main]

use cni::Config;
use settings::Settings;

const LIST: &[u8] = br#"{"cniVersion": "1.1.0", "name": "a", "type": "bridge",
    "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}"#;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let settings = Settings::from_parts([], |_| Ok(Some(input.into())), plugins::VOCABULARY);
    let overrides = &settings.overrides;
    let problems = settings.problems.iter().map(|one| one.error.clone());
    for error in problems.chain(plugins::bad_values(overrides)) {
        let message = error.message;
        assert!(!message.contains(char::is_control), "{message:?}");
        assert!(message.contains("config.toml"), "no place in {message:?}");
    }

    let config = Config::parse(LIST).expect("the list is valid");
    for plugin in plugins::BUILTINS {
        let read = |config: &Config| (plugin.read)(config, None).map(drop);
        if read(&config).is_ok() {
            assert_eq!(overrides.read_leniently(plugin.name, &config, read), Ok(()));
        }
    }
});
