//! `clm import`.

mod eks;
mod kubeconfig;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use crate::output;

const HEADER: &str =
    "# Check each environment: test goes first. A cluster whose name does not say that it is for tests is production.";

#[derive(clap::Args)]
pub struct Args {
    /// The kubeconfig to read [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Import only this context; repeatable [default: all]
    #[arg(long, value_name = "NAME")]
    context: Vec<String>,
    /// Give each cluster one pool of all its Linux hosts, with this profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Import the EKS clusters of this account, and read no kubeconfig
    #[arg(long, value_name = "ID", requires = "region", conflicts_with_all = ["kubeconfig", "context", "profile"])]
    aws_account: Option<String>,
    /// A region of that account; repeatable
    #[arg(long, value_name = "NAME", requires = "aws_account")]
    region: Vec<String>,
    /// The name of the role to assume in that account
    #[arg(long, value_name = "NAME", requires = "aws_account")]
    assumed_role: Option<String>,
    /// The branch that the clusters follow
    #[arg(long, value_name = "BRANCH", default_value = "main")]
    channel: String,
}

/// A JSON string is one in YAML too, whatever its text.
fn quoted(text: &str) -> Value {
    text.into()
}

pub async fn run(args: Args) -> Result<()> {
    let entries = match &args.aws_account {
        Some(account) => eks::entries(&args, account).await?,
        None => kubeconfig::entries(&args)?,
    };
    let end = "# Keep this line last. It shows that the file is whole.\n...";
    output::print(format_args!("{HEADER}\nclusters:\n{}\n{end}", entries.join("\n")));
    Ok(())
}
