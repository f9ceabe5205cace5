//! A plan as lines that each begin with a sign, as those of a diff do.

use clm_core::difference::Field;
use clm_core::list_briefly;
use clm_core::stack::{Change, Effect};
use clm_engine::status::label;
use clm_engine::update::plan::{PlanAction, PoolPlan};
use console::style;
use similar::{ChangeTag, TextDiff};

use super::{Outcome, Planned};
use crate::output::{count, plain};

const CONTEXT_LINES: usize = 2;

#[derive(Default)]
pub struct Outline {
    pub lines: Vec<(char, String)>,
}

fn sign(action: PlanAction) -> char {
    match action {
        PlanAction::Create => '+',
        PlanAction::Delete | PlanAction::Shrink => '-',
        PlanAction::Roll | PlanAction::Run => '!',
        PlanAction::Update | PlanAction::TakeOver => '~',
    }
}

impl Outline {
    fn add(&mut self, sign: char, depth: usize, text: impl AsRef<str>) {
        self.lines.extend(plain(text.as_ref()).lines().map(|line| (sign, format!("{}{line}", "  ".repeat(depth)))));
    }

    fn pool(&mut self, PoolPlan { name, action, nodes, at_most, size, reasons }: &PoolPlan) {
        let what = match action {
            PlanAction::Create => format!("gets {}", count(*nodes, "new node")),
            PlanAction::Roll => {
                format!("rolls {}{nodes} of {}", if *at_most { "up to " } else { "" }, count(*size, "node"))
            }
            PlanAction::Shrink => format!("loses {nodes} of {}", count(*size, "node")),
            _ => format!("is removed, with {}", count(*nodes, "node")),
        };
        self.add(sign(*action), 0, format!("pool {name} {what}"));
        reasons.iter().for_each(|reason| self.add(' ', 1, format!("because {reason}")));
    }

    fn change(&mut self, Change { logical_id, resource_type, effect, properties, values, .. }: &Change) {
        let (sign, verb) = match effect {
            Effect::Add => ('+', "add"),
            Effect::Modify => ('~', "modify"),
            Effect::Replace => ('!', "REPLACE"),
            Effect::Remove => ('-', "remove"),
        };
        let properties = if properties.is_empty() { String::new() } else { format!(": {}", properties.join(", ")) };
        self.add(sign, 1, format!("{verb} {logical_id} ({resource_type}){properties}"));
        values.iter().for_each(|field| self.field(field, 2));
    }

    fn field(&mut self, Field { path, before, after }: &Field, depth: usize) {
        if [before, after].into_iter().flatten().all(|text| !text.trim_end().contains('\n')) {
            let sides =
                [('-', before), ('+', after)].into_iter().filter_map(|(sign, text)| Some((sign, text.as_ref()?)));
            return sides.for_each(|(sign, text)| self.add(sign, depth, format!("{path}: {text}")));
        }
        self.add('~', depth, format!("{path}:"));
        let mut config = TextDiff::configure();
        let diff = config
            .timeout(std::time::Duration::from_secs(1))
            .diff_lines(before.as_deref().unwrap_or_default(), after.as_deref().unwrap_or_default());
        for line in diff.grouped_ops(CONTEXT_LINES).iter().flatten().flat_map(|step| diff.iter_changes(step)) {
            let sign = match line.tag() {
                ChangeTag::Delete => '-',
                ChangeTag::Insert => '+',
                ChangeTag::Equal => ' ',
            };
            self.add(sign, depth + 1, line.value());
        }
    }

    /// What matters most comes first.
    pub fn of(Planned { plan, registry_edits, .. }: &Planned) -> Self {
        let mut outline = Self::default();
        plan.refusals.iter().for_each(|why| outline.add('!', 0, format!("error: {why}")));
        registry_edits.iter().for_each(|field| outline.add('~', 0, format!("registry: {field}")));
        plan.upgrades.iter().for_each(|upgrade| outline.add('!', 0, format!("upgrade {upgrade}")));
        plan.pools.iter().for_each(|pool| outline.pool(pool));
        for blockage in &plan.blockers {
            let how = if blockage.lasting { "would block" } else { "would block for now" };
            outline.add('!', 0, format!("{} {how}: {}", list_briefly(&blockage.pods), blockage.cause));
        }
        for loss in &plan.losses {
            outline.add('!', 0, format!("{} would be evicted: {}", list_briefly(&loss.pods), loss.what));
        }
        plan.deletions.iter().for_each(|thing| outline.add('-', 0, format!("delete {thing}")));
        for stack in &plan.stacks {
            outline.add(sign(stack.action), 0, format!("{} stack {}", label(stack.action), stack.name));
            stack.changes.iter().for_each(|change| outline.change(change));
        }
        for object in &plan.objects {
            outline.add(sign(object.action), 0, format!("{} {object}", label(object.action).replace('_', " ")));
            object.fields.iter().for_each(|field| outline.field(field, 1));
        }
        plan.notes.iter().for_each(|note| outline.add('#', 0, format!("note: {note}")));
        outline
    }
}

/// One cluster's plan in a few words.
pub fn gist(Planned { outcome, plan, registry_edits, .. }: &Planned) -> String {
    let drained = plan.pools.iter().filter(|pool| pool.action != PlanAction::Create).map(|pool| pool.nodes).sum();
    let replaced =
        plan.stacks.iter().flat_map(|stack| &stack.changes).filter(|it| it.effect == Effect::Replace).count();
    let parts = [
        (registry_edits.len(), "registry edit", ""),
        (plan.stacks.len(), "stack", ""),
        (plan.upgrades.len(), "upgrade", " in EKS"),
        (replaced, "resource", " replaced"),
        (plan.objects.len(), "object", ""),
        (drained, "node", " drained"),
        (plan.blockers.iter().map(|blockage| blockage.pods.len()).sum(), "pod", " blocking"),
        (plan.deletions.len(), "thing", " deleted"),
    ];
    let parts = parts.iter().filter(|(number, ..)| *number > 0).map(|(number, noun, rest)| count(*number, noun) + rest);
    match (outcome, parts.collect::<Vec<_>>().join(", ")) {
        (Outcome::Error, _) => "error".to_owned(),
        (Outcome::NoChanges, _) => "no changes".to_owned(),
        (_, parts) if parts.is_empty() => "new nodes".to_owned(),
        (_, parts) => parts,
    }
}

pub fn coloured(planned: &Planned) -> String {
    let line = |(sign, text): &(char, String)| {
        let line = style(format!("\n  {sign} {text}"));
        match sign {
            '+' => line.green(),
            '-' => line.red(),
            '~' => line.yellow(),
            '!' => line.magenta().bold(),
            '#' => line.dim(),
            _ => line,
        }
        .to_string()
    };
    let lines = Outline::of(planned).lines.iter().map(line).collect::<String>();
    let id = plain(planned.id.as_str());
    let at = if planned.revision.is_empty() { String::new() } else { format!(" at {:.12}", planned.revision) };
    format!("{}{at}: {}{lines}\n", style(id).bold(), gist(planned))
}

pub fn total(plans: &[Planned]) -> String {
    let number = |outcome| plans.iter().filter(|planned| planned.outcome == outcome).count();
    let [same, changed, failed] = [Outcome::NoChanges, Outcome::Changes, Outcome::Error].map(number);
    format!("{}: {changed} with changes, {same} without, {failed} with an error.", count(plans.len(), "cluster"))
}
