use super::options::Aws;

#[derive(clap::Subcommand)]
pub(super) enum Command {}

pub(super) async fn run(command: Command, _: &Aws) -> anyhow::Result<()> {
    match command {}
}
