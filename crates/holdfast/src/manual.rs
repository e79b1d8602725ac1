//! The man page and the completion scripts, made from the command line's definition.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::cli::Cli;
use crate::output;

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "holdfast", &mut script);
    output::print(&String::from_utf8(script)?).map(drop)
}

/// One page for all commands, each of which is a section.
pub fn page() -> Result<()> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let (man, mut head) = (Man::new(root.clone()), Vec::new());
    man.render_title(&mut head)?;
    man.render_name_section(&mut head)?;
    man.render_synopsis_section(&mut head)?;
    man.render_description_section(&mut head)?;
    let mut page = String::from_utf8(head)? + &examples(&root);

    for command in root.get_subcommands() {
        let (man, mut body) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut body)?;
        man.render_description_section(&mut body)?;
        man.render_options_section(&mut body)?;
        page += &format!(".SH \"holdfast {}\"\n", command.get_name());
        let body = String::from_utf8(body)?;
        page.extend(body.split_inclusive('\n').map(|line| {
            if line.starts_with(".SH") {
                ".PP\n"
            } else {
                line
            }
        }));
        page += &examples(command);
    }
    output::print(&page).map(drop)
}

/// Unfilled, since the examples are laid out in columns.
fn examples(command: &clap::Command) -> String {
    command.get_after_help().map_or(String::new(), |text| {
        format!(".PP\n.nf\n{}\n.fi\n", text.to_string().replace('-', "\\-"))
    })
}
