//! The commands.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clm::output::{self, Logs};
use clm_core::fleet::Command as Verb;

use crate::commands::{
    check, controller, decommission, demo, doctor, drain, facts, history, import, init, plan, provision, remote,
    render, schedule, status, sync, validate,
};

#[derive(Parser)]
#[command(name = "clm", version = clm::VERSION, about, args_override_self = true, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub logs: Logs,
}

/// The end of a command's help.
fn examples(lines: &[&str]) -> String {
    format!("Examples:{}", lines.iter().map(|line| format!("\n  clm {line}")).collect::<String>())
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch the engine roll a simulated fleet
    #[command(after_help = examples(&["demo", "demo --listen 127.0.0.1:9090 --exit-when-done"]))]
    Demo(demo::Args),
    /// Copy a config channel to start from, with an example registry, into a new folder
    #[command(after_help = examples(&["init eks my-fleet", "init addons-only my-fleet"]))]
    Init(init::Args),
    /// Print a registry of the clusters that you have already
    #[command(after_help = examples(&["import > clusters.yaml", "import --context shop --profile os-patch", "import --aws-account 111111111111 --region eu-central-1"]))]
    Import(import::Args),
    /// Check the access to the registry, git, AWS and each cluster, and say what to fix
    #[command(after_help = examples(&["doctor --directory . --assumed-role clm"]))]
    Doctor(doctor::Args),
    /// Show what an update would change. Exits with 0 for no changes, 2 for changes, and 1 for an error
    #[command(after_help = examples(&[
        "plan --directory . --cluster shop",
        "plan --config-source main:git:../channel --branch new-image --base main --output markdown",
    ]))]
    Plan(plan::Args),
    /// Find what would stop or harm an upgrade. Exits with 2 if something blocks, and 1 if it could not look
    #[command(after_help = examples(&["check --directory . --to 1.35", "check --directory . --cluster shop --output json"]))]
    Check(check::Args),
    /// Keep the fleet up to date
    #[command(after_help = examples(&[
        "controller --config-source main:git:git@example.org:ops/channel.git --state-dir state",
    ]))]
    Controller(controller::Args),
    /// Bring clusters to the head of their channel, once
    #[command(after_help = examples(&["provision --directory . --cluster shop"]))]
    Provision(provision::Args),
    /// Delete clusters
    #[command(after_help = examples(&["decommission --directory . --cluster shop --dry-run"]))]
    Decommission(decommission::Args),
    /// Empty nodes as fast as their disruption budgets allow
    #[command(after_help = examples(&["drain node-1 node-2 --timeout 30m", "drain --selector pool=batch --dry-run"]))]
    Drain(drain::Args),
    /// Show what the controller would do at some time, and what the other clusters wait for
    #[command(after_help = examples(&["schedule --directory . --rollout-policy policy.yaml --at 2027-03-28T01:00:00Z"]))]
    Schedule(schedule::Args),
    /// Show a running controller's stages and clusters
    #[command(after_help = examples(&["status --watch", "status --server clm.example.org:9090 --output json"]))]
    Status(status::Args),
    /// Show a running controller's releases, what became of one, or a cluster's updates
    #[command(after_help = examples(&["history", "history 3f1c9a7", "history --cluster shop"]))]
    History(history::Args),
    /// Admit a revision to a stage
    #[command(after_help = examples(&["approve 3f1c9a7 --stage production --reason 'change 4711' --api-token-file token"]))]
    Approve(remote::Args),
    /// Stop a revision everywhere, and later ones that have its change after the first stage
    #[command(after_help = examples(&["halt 3f1c9a7 --reason 'DNS errors' --api-token-file token"]))]
    Halt(remote::Args),
    /// Name the fix for a halted revision, or lift its halt and rollbacks if it was fine after all
    #[command(after_help = examples(&["resume 3f1c9a7 --fixed-by 8d20e4b --reason fixed --api-token-file token", "resume 3f1c9a7 --reason 'it was the network' --api-token-file token"]))]
    Resume(remote::ResumeArgs),
    /// Return a stage to its last proven revision, and halt the one that it leaves
    #[command(after_help = examples(&["rollback --stage production --reason 'DNS errors' --api-token-file token"]))]
    Rollback(remote::RollbackArgs),
    /// Let a revision ignore windows and freezes
    #[command(after_help = examples(&["override 3f1c9a7 --for 6h --reason 'kernel fix' --api-token-file token"]))]
    Override(remote::OverrideArgs),
    /// Have a running controller check a cluster for drift now, and repair that
    #[command(after_help = examples(&["sync shop --api-token-file token", "sync shop --dry-run --api-token-file token"]))]
    Sync(sync::Args),
    /// Write out what a channel renders to for one cluster, offline
    #[command(after_help = examples(&["render --directory . --facts facts.json --cluster shop --out out"]))]
    Render(render::Args),
    /// Check the registry, the policy and the rendering of every cluster, offline
    #[command(after_help = examples(&["validate --directory . --facts facts.json --rollout-policy policy.yaml"]))]
    Validate(validate::Args),
    /// Write what the templates learn from AWS to a file, for --facts
    #[command(after_help = examples(&["facts --directory . --assumed-role clm --out facts.json"]))]
    Facts(facts::Args),
    /// Print the completions for a shell
    #[command(after_help = examples(&["completions bash > ~/.local/share/bash-completion/completions/clm"]))]
    Completions { shell: clap_complete::Shell },
}

fn print_completions(shell: clap_complete::Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "clm", &mut script);
    output::print(String::from_utf8_lossy(&script));
}

impl Cli {
    pub fn read(arguments: Vec<OsString>) -> Self {
        let arguments = crate::go_clm::normalised(&Self::command(), arguments);
        Self::try_parse_from(&arguments).unwrap_or_else(|error| {
            // A slip on the command line must not read as a plan with changes, or a check that has found something.
            if error.use_stderr() && arguments.get(1).is_some_and(|command| command == "plan" || command == "check") {
                error.print().ok();
                std::process::exit(1);
            }
            error.exit()
        })
    }
}

pub async fn run(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Controller(args) => controller::run(args).await,
        Command::Provision(args) => provision::run(args).await,
        Command::Decommission(args) => decommission::run(args).await,
        Command::Drain(args) => drain::run(args).await,
        Command::Schedule(args) => schedule::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::History(args) => history::run(args).await,
        Command::Plan(args) => return plan::run(args).await,
        Command::Check(args) => return check::run(args).await,
        Command::Doctor(args) => doctor::run(args).await,
        Command::Approve(args) => remote::order(Verb::Approve, args).await,
        Command::Halt(args) => remote::order(Verb::Halt, args).await,
        Command::Resume(args) => remote::resume(args).await,
        Command::Rollback(args) => remote::roll_back(args).await,
        Command::Override(args) => remote::overrule(args).await,
        Command::Sync(args) => sync::run(args).await,
        Command::Render(args) => render::run(args).await,
        Command::Validate(args) => validate::run(args).await,
        Command::Facts(args) => facts::run(args).await,
        Command::Demo(args) => demo::run(args).await,
        Command::Import(args) => import::run(args).await,
        Command::Init(args) => init::run(args),
        Command::Completions { shell } => {
            print_completions(shell);
            Ok(())
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}
