use super::options::{Aws, Target};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    target: Target,
}

pub(super) async fn run(args: Args, aws: &Aws) -> anyhow::Result<()> {
    args.target.settings(aws).await?;
    anyhow::bail!("this command is not built yet")
}
