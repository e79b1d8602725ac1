//! Gives every plugin's reader the same input: `CNI_ARGS` on the first line, then the
//! configuration. None may panic, and what one accepts must make sense.
#![no_main]

use cni::json::Field;
use cni::{Args, CniResult, Config};
use ipam::Request;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let line = input.iter().position(|&byte| byte == b'\n');
    let (args, document) = input.split_at(line.unwrap_or(0));
    if let Some(config) = accepted(Config::parse(document)) {
        read(&config, &Args(String::from_utf8_lossy(args).into_owned()));
    }
});

fn read(config: &Config, args: &Args) {
    for plugin in plugins::ALL {
        accepted((plugin.read)(config, Some(args)));
        accepted((plugin.read)(config, None));
        (plugin.hints)(config);
    }

    accepted(config.valid_attachments());
    if let Some(request) = accepted(Request::read(config, args)) {
        ranges_offer_what_they_list(&request);
    }
    if let Some(previous) = accepted(config.previous()).flatten() {
        a_result_survives_being_passed_on(config, &previous);
    }
    let settings = accepted(plugins::checkpoint::Checkpoint::read(config));
    for plugin in settings.into_iter().flat_map(|settings| settings.plugins) {
        let inner = plugin.config().expect("a delegate's input is valid");
        assert_eq!(
            (inner.version, &inner.network),
            (config.version, &config.network)
        );
    }
}

/// A refusal goes into logs and onto terminals.
fn accepted<T>(outcome: cni::Result<T>) -> Option<T> {
    let is_printable = |error: &cni::Error| {
        let message = &error.message;
        assert!(!message.contains(char::is_control), "{message:?}");
    };
    outcome.inspect_err(is_printable).ok()
}

fn ranges_offer_what_they_list(request: &Request) {
    for set in &request.sets {
        let first: Vec<_> = set.after(None).take(8).collect();
        assert_eq!(first.len() as u128, set.capacity().min(8));
        for (index, &address) in first.iter().enumerate() {
            assert!(set.offers(address) && !first[..index].contains(&address));
            let granted = set.grant(address).expect("a listed address is granted");
            assert_ne!(granted.gateway, Some(address));
        }
    }
}

fn a_result_survives_being_passed_on(config: &Config, previous: &CniResult) {
    if let Some(printed) = accepted(previous.to_json(config.version)) {
        let reread = CniResult::read(&Field::root(&printed)).expect("our own result is valid");
        assert_eq!(reread.to_json(config.version), Ok(printed));
    }
}
