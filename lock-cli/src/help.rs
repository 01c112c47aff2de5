//! What `--help` shows after the options, and the manual page that is made from all of it.

use std::io;

use clap::Command;
use clap_mangen::{Man, roff::Roff};

const EXIT_STATUS: &str = "\
Exit status:
  the command's own, or 128 plus the signal that ended it
  2    bad usage            69   server unreachable    70   other error
  75   lock busy (see -E)   76   lock lost             77   permission denied
  124  --max-hold was over  126  cannot run command    127  command not found";

const EXIT_STATUS_OF_ACQUIRE: &str = "\
Exit status:
  2    bad usage            69   server unreachable    70   other error
  75   lock busy (see -E)   77   permission denied";

const SCHEDULES: &str = "\
Schedules:
  '0 2 * * *'                          as in a crontab, in UTC
  'CRON_TZ=Europe/Berlin 0 2 * * *'    in a time zone
  @hourly, @daily, '@every 90s'

The command also gets LOCK_TIME and LOCK_ATTEMPT.
On TERM, lockctl passes it on, waits and exits with 0.";

/// Of each command, the examples and any further text.
fn examples(command: &str) -> (&'static [&'static str], &'static str) {
    match command {
        "lockctl" => (
            &[
                "export LOCK_URL=postgres://app@db/shop",
                "lockctl doctor",
                "lockctl run deploy ./deploy.sh",
            ],
            EXIT_STATUS,
        ),
        "run" => (
            &[
                "lockctl run deploy ./deploy.sh",
                "lockctl run -w 60 --max-hold 10m deploy ./deploy.sh",
                "lockctl run --once v42 migrations ./migrate.sh",
            ],
            EXIT_STATUS,
        ),
        "cron" => (&["lockctl cron '0 2 * * *' backup ./backup.sh"], SCHEDULES),
        "runs" => (&["lockctl runs backup"], ""),
        "acquire" => (&["lockctl acquire deploy --keep-for 20m -w 600"], EXIT_STATUS_OF_ACQUIRE),
        "extend" => (&["lockctl extend deploy --token 4352 --keep-for 20m"], ""),
        "watch" => (&["lockctl watch scheduler"], ""),
        "status" => (&["lockctl status deploy --json"], ""),
        "list" => (&["lockctl list invoices/"], ""),
        "release" => (&["lockctl release deploy --token 4352"], ""),
        "doctor" => (&["lockctl doctor --url redis://localhost"], ""),
        "completions" => (&["lockctl completions bash > lockctl.bash"], ""),
        "man" => (&["lockctl man | man -l -"], ""),
        _ => (&[], ""),
    }
}

/// Adds the examples to `command` and its subcommands.
pub(crate) fn with_examples(command: Command) -> Command {
    let (examples, further) = examples(command.get_name());
    let text = format!("Examples:\n  {}\n\n{further}", examples.join("\n  "));
    command.after_help(text.trim_end().to_owned()).mut_subcommands(with_examples)
}

/// One page in roff, with a section for each subcommand.
pub(crate) fn man_page(lockctl: Command) -> io::Result<String> {
    let mut lockctl = lockctl.disable_help_subcommand(true);
    lockctl.build();
    let (man, mut head) = (Man::new(lockctl.clone()), Vec::new());
    man.render_title(&mut head)?;
    man.render_name_section(&mut head)?;
    let mut page = String::from_utf8_lossy(&head).into_owned() + &usage(&lockctl)?;
    for command in lockctl.get_subcommands().filter(|command| !command.is_hide_set()) {
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        let heading = command.get_name().to_uppercase();
        page += &Roff::new().control("SH", [&*heading]).text([about.into()]).render();
        // Its own sections become subsections.
        page += &usage(command)?.replace("\n.SH ", "\n.SS ");
    }
    Ok(page)
}

/// The synopsis, the options and the examples.
fn usage(command: &Command) -> io::Result<String> {
    let (man, mut text) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut text)?;
    man.render_options_section(&mut text)?;
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut unfilled = Roff::new();
    unfilled.control("PP", []).control("nf", []).text([examples.into()]).control("fi", []);
    unfilled.to_writer(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::arguments::Arguments;

    #[test]
    fn every_command_has_an_example_that_parses_and_is_in_the_manual_page() {
        let lockctl = with_examples(Arguments::command());
        let page = man_page(lockctl.clone()).unwrap().replace("\\-", "-").replace("\\*(Aq", "'");
        for command in lockctl.get_subcommands().filter(|command| !command.is_hide_set()) {
            let (examples, _) = examples(command.get_name());
            assert!(!examples.is_empty(), "{command}");
            for example in examples {
                let words = shlex::split(example.split(['>', '|']).next().unwrap()).unwrap();
                let parsed = lockctl.clone().try_get_matches_from(words).unwrap();
                assert_eq!(parsed.subcommand_name(), Some(command.get_name()));
                assert!(page.contains(example), "{example}");
            }
        }
    }
}
