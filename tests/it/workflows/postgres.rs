//! A PostgreSQL server of the test's own, on a Unix socket.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid, User};
use sqlx::PgPool;
use tempfile::TempDir;

use crate::support::eventually;

pub struct Postgres {
    server: Child,
    directory: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let data = directory.path().join("data");
        let mut initdb = command("initdb", directory.path());
        let made = initdb.args(["--no-sync", "--auth=trust", "--username=postgres"]).arg(&data);
        let made = made.output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let mut server = command("postgres", directory.path());
        server.arg("-D").arg(data).arg("-k").arg(directory.path());
        server.args(["-F", "-c", "listen_addresses="]).stderr(Stdio::null());
        Self { server: server.spawn().unwrap(), directory }
    }

    pub fn url(&self) -> String {
        format!("postgres:///postgres?user=postgres&host={}", self.directory.path().display())
    }

    pub async fn connect(&self) -> PgPool {
        eventually("PostgreSQL to start", async || PgPool::connect(&self.url()).await.ok()).await
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike SIGKILL, this takes the server's children with it.
        let _ = kill(Pid::from_raw(self.server.id().cast_signed()), Signal::SIGQUIT);
        let _ = self.server.wait();
    }
}

/// PostgreSQL refuses to run as root.
fn command(program: &str, directory: &Path) -> Command {
    let mut command = Command::new(locate(program));
    command.current_dir(directory);
    if Uid::effective().is_root() {
        let user = User::from_name("postgres").unwrap().expect("there is no `postgres` user");
        chown(directory, Some(user.uid.as_raw()), Some(user.gid.as_raw())).unwrap();
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

/// Debian keeps the server's programs off `PATH`.
fn locate(program: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let mut installed = versions.map(|version| version.path().join("bin").join(program));
    installed.find(|path| path.exists()).unwrap_or_else(|| program.into())
}
