//! Plans as a comment on a pull request.

use super::outline::{Outline, gist, total};
use super::{Outcome, Planned};

/// GitHub takes 65,536 characters.
pub const LONGEST_COMMENT: usize = 60_000;
/// Less than this of a cluster's plan is not worth showing.
const SHORTEST_PART: usize = 2000;

/// Names come from the registry, and must not act as markup or mention anyone.
pub fn escaped(text: &str) -> String {
    let safe =
        |c: char| if c.is_alphanumeric() || " ,-".contains(c) { c.to_string() } else { format!("&#{};", u32::from(c)) };
    text.chars().map(safe).collect()
}

fn fenced(mut lines: String, room: usize) -> String {
    if lines.len() > room {
        lines =
            format!("{}\n# The rest is cut. Run clm plan for all of it.\n", &lines[..lines.floor_char_boundary(room)]);
    }
    let fence = "`".repeat(lines.split(|c| c != '`').map(str::len).max().unwrap_or_default().max(2) + 1);
    format!("{fence}diff\n{lines}{fence}")
}

fn part(planned: &Planned, room: usize) -> String {
    let lines = Outline::of(planned).lines.iter().map(|(sign, text)| format!("{sign} {text}\n")).collect();
    let open = if planned.outcome == Outcome::Error || !planned.plan.pools.is_empty() { " open" } else { "" };
    let title = format!("<b>{}</b>: {}", escaped(planned.id.as_str()), gist(planned));
    format!("\n<details{open}><summary>{title}</summary>\n\n{}\n\n</details>\n", fenced(lines, room))
}

/// `policy` is the diff of the rollout policy.
pub(super) fn comment(plans: &[Planned], policy: &str) -> String {
    let mut shown: Vec<&Planned> = plans.iter().filter(|planned| planned.outcome != Outcome::NoChanges).collect();
    shown.sort_by_key(|planned| planned.outcome != Outcome::Error);
    let mut text = format!("### clm plan\n\n{}\n", total(plans));
    let room = (LONGEST_COMMENT / shown.len().max(1)).max(SHORTEST_PART);
    if !policy.is_empty() {
        text += &format!("\nThe rollout policy changes:\n\n{}\n", fenced(policy.to_owned(), 2 * SHORTEST_PART));
    }
    for (at, part) in shown.iter().map(|planned| part(planned, room - SHORTEST_PART / 4)).enumerate() {
        if text.len() + part.len() > LONGEST_COMMENT + SHORTEST_PART {
            return format!("{text}\n{} more have changes. Run `clm plan` for all of them.\n", shown.len() - at);
        }
        text += &part;
    }
    text
}

#[cfg(test)]
mod tests {
    use clm_engine::update::plan::Plan;

    use super::*;

    fn failed(id: &str, why: String) -> Planned {
        let plan = Plan { refusals: vec![why], ..Plan::default() };
        Planned { id: id.into(), revision: String::new(), outcome: Outcome::Error, registry_edits: Vec::new(), plan }
    }

    #[test]
    fn no_text_leaves_its_fence_or_becomes_markup() {
        let text = comment(&[failed("<img>@all", "a\n````\n# b".to_owned())], "");
        assert!(
            text.contains("&#60;img&#62;&#64;all") && text.contains("\n`````diff\n! error: a\n! ````\n! # b\n`````\n"),
            "{text}"
        );
    }

    #[test]
    fn a_large_fleet_fits_in_a_comment() {
        let text = comment(&(0..500).map(|at| failed(&at.to_string(), "é".repeat(9000))).collect::<Vec<_>>(), "");
        assert!(text.len() < 65_536 && text.contains("more have changes"));
    }
}
