//! `holdfast config`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use model::BackendKind;
use serde::Serialize;
use serde_json::Value;
use settings::{Settings, Source};

use crate::cli::Config;
use crate::output::{self, BAD, DOUBTFUL, FAINT, STRONG, heading, plain, styled};

#[derive(Serialize)]
struct Report<'a> {
    file: &'a Path,
    file_exists: bool,
    settings: Vec<General>,
    overrides: Vec<Override<'a>>,
    errors: Vec<String>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct General {
    key: &'static str,
    /// `null` if it is left to the host or the call.
    value: Value,
    #[serde(skip)]
    otherwise: &'static str,
    #[serde(flatten)]
    origin: Origin,
}

#[derive(Serialize)]
struct Override<'a> {
    network: &'a str,
    plugin: &'static str,
    key: String,
    value: &'a Value,
    #[serde(flatten)]
    origin: Origin,
}

/// A default has neither.
#[derive(Default, Serialize)]
struct Origin {
    variable: Option<String>,
    line: Option<usize>,
}

pub fn run(options: &Config) -> Result<ExitCode> {
    let settings = Settings::load(plugins::VOCABULARY);
    let overrides = settings.overrides.all.iter().map(|one| Override {
        network: &one.network,
        plugin: one.plugin.plugin,
        key: one.keys.join("."),
        value: &one.value,
        origin: Origin::of(&one.source),
    });
    let report = Report {
        file: &settings.file,
        file_exists: settings.has_file,
        settings: general(&settings),
        overrides: overrides.collect(),
        errors: errors(&settings),
        warnings: (settings.unknown_variables.iter().map(ToString::to_string)).collect(),
    };
    let text = if options.json {
        output::json(&report)?
    } else {
        report.text()?
    };
    output::print(&text)?;
    Ok(output::exit_code(report.errors.is_empty()))
}

/// Each setting that fails a new ADD.
pub fn errors(settings: &Settings) -> Vec<String> {
    let problems = settings.problems.iter().map(|one| one.error.clone());
    let errors = problems.chain(plugins::bad_values(&settings.overrides));
    errors.map(|error| error.message).collect()
}

fn general(settings: &Settings) -> Vec<General> {
    let mut backends = BackendKind::NAMES.into_iter();
    let backend = backends.find(|&(_, kind)| Some(kind) == settings.backend);
    let repair = (settings.repair).map(|is_on| if is_on { "always" } else { "never" });
    let directory = settings.state_directory.to_string_lossy();
    let timeout = settings.timeout.map(|limit| limit.as_secs());
    let rows: [(_, Value, _); 4] = [
        (
            "backend",
            backend.map(|(name, _)| name).into(),
            "iptables, where that works",
        ),
        ("repair", repair.into(), "for Nomad, or as checkpoint says"),
        ("state_dir", directory.into(), ""),
        ("timeout", timeout.into(), "30 for a lock, 60 for a program"),
    ];
    let row = |(key, value, otherwise)| {
        let chosen = settings.chosen.iter().find(|one| one.key == key);
        General {
            key,
            value,
            otherwise,
            origin: chosen
                .map(|one| Origin::of(&one.source))
                .unwrap_or_default(),
        }
    };
    rows.map(row).into()
}

impl Origin {
    fn of(source: &Source) -> Self {
        match source {
            Source::Variable(name) => Self {
                variable: Some(name.clone()),
                line: None,
            },
            &Source::Line(_, line) => Self {
                variable: None,
                line: Some(line),
            },
        }
    }

    fn cell(&self) -> String {
        match (&self.variable, self.line) {
            (Some(name), _) => plain(name),
            (None, Some(line)) => format!("line {line}"),
            (None, None) => styled(FAINT, "default"),
        }
    }
}

impl Report<'_> {
    fn text(&self) -> Result<String> {
        let absence = if self.file_exists {
            ""
        } else {
            " (there is none)"
        };
        let mut text = format!("Settings file: {}{absence}\n\n", plain(self.file.display()));
        let rows = self.settings.iter().map(|one| {
            let value = match &one.value {
                Value::Null => styled(FAINT, one.otherwise),
                value => plain(value),
            };
            [one.key.into(), one.origin.cell(), value]
        });
        text += &output::table(
            [heading(["SETTING", "FROM", "VALUE"])]
                .into_iter()
                .chain(rows),
        )?;
        for table in
            (self.overrides).chunk_by(|a, b| (a.network, a.plugin) == (b.network, b.plugin))
        {
            if let Some(Override {
                network, plugin, ..
            }) = table.first()
            {
                let title = match *network {
                    "*" => format!("{plugin} on every network"),
                    name => format!("{plugin} on the network {name}"),
                };
                text += &format!("\n{}\n", styled(STRONG, title));
            }
            let row = |one: &Override| [plain(&one.key), one.origin.cell(), plain(one.value)];
            text += &output::table(table.iter().map(row))?;
        }
        if self
            .settings
            .iter()
            .any(|one| one.origin.variable.is_some())
        {
            text += "\nThe variables are this shell's. The runtime and `watch` may have others.\n";
        }
        for (label, style, all) in [
            ("error:", BAD, &self.errors),
            ("warning:", DOUBTFUL, &self.warnings),
        ] {
            for one in all {
                text += &format!("\n{} {}\n", styled(style.bold(), label), plain(one));
            }
        }
        Ok(text)
    }
}
