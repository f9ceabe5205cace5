//! The Go CLM's habits on a command line.

use std::ffi::OsString;

use clap::ArgAction;

/// Flags may come before the command, and a switch is turned off again by its `--no-` form.
pub fn normalised(root: &clap::Command, arguments: Vec<OsString>) -> Vec<OsString> {
    let flags = || root.get_subcommands().flat_map(clap::Command::get_arguments).chain(root.get_arguments());
    let flag = |word: &str| {
        flags().find(|flag| {
            flag.get_long().is_some_and(|long| word.strip_prefix("--") == Some(long))
                || flag.get_short().is_some_and(|short| word == format!("-{short}"))
        })
    };
    let is_switch = |word: &str| flag(word).is_some_and(|flag| matches!(flag.get_action(), ArgAction::SetTrue));
    let mut arguments = arguments.into_iter();
    let mut result = Vec::new();
    let mut has_command = false;
    result.extend(arguments.next());
    while let Some(argument) = arguments.next() {
        let word = argument.to_string_lossy().into_owned();
        match word.strip_prefix("--no-").map(|name| format!("--{name}")).filter(|switch| is_switch(switch)) {
            Some(switch) => result.retain(|earlier| *earlier != *switch),
            None if word == "--" || word == "help" && !has_command => {
                result.extend([argument].into_iter().chain(&mut arguments))
            }
            None if !has_command && root.find_subcommand(&word).is_some() => {
                has_command = true;
                result.insert(1, argument);
            }
            None if flag(&word).is_some() && !is_switch(&word) => {
                result.extend([argument].into_iter().chain(arguments.next()))
            }
            None => result.push(argument),
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn flags_stand_anywhere_and_switches_have_a_negative() {
        Cli::command().debug_assert();
        for (typed, meant) in [
            (
                "clm --directory controller --dry-run controller -f x",
                "clm controller --directory controller --dry-run -f x",
            ),
            ("clm --apply-only provision --no-apply-only --no-debug", "clm provision"),
            ("clm drain demo", "clm drain demo"),
            ("clm help drain", "clm help drain"),
        ] {
            assert_eq!(
                normalised(&Cli::command(), typed.split(' ').map(OsString::from).collect()).join(" ".as_ref()),
                meant
            );
        }
    }
}
