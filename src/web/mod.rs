//! The inbox as a web page: an axum router to serve alone, or to mount behind your own login.
//!
//! ```no_run
//! use steadfast::dead::Inbox;
//! use steadfast::web::Ui;
//!
//! # async fn example() -> Result<(), steadfast::Error> {
//! let inbox = Ui::new(Inbox::from_env().await?).host("admin.example.com").router()?;
//! let admin: axum::Router = axum::Router::new().nest("/inbox", inbox);
//! # Ok(())
//! # }
//! ```
//!
//! Pages are rendered on the server, with no script and no outside asset. Every link is relative,
//! so the router works under any path.

mod actions;
mod chart;
mod counts;
mod guard;
mod job;
mod list;
mod overview;
mod page;
mod params;
mod tasks;

use std::sync::Arc;
use std::time::SystemTime;

pub use axum;
use axum::Router;
use axum::extract::OriginalUri;
use axum::http::header::CONTENT_TYPE;
use axum::response::Redirect;
use axum::routing::{get, post};

use self::counts::Counts;
use self::guard::Guard;
use self::tasks::Tasks;
use crate::base::{Error, Result};
use crate::dead::Inbox;

const SHORTEST_TOKEN: usize = 16;

/// Builds the page's router.
#[must_use]
pub struct Ui {
    inbox: Inbox,
    read_only: bool,
    hosts: Vec<String>,
    token: Option<String>,
}

/// What every request shares.
struct Site {
    inbox: Inbox,
    guard: Guard,
    counts: Counts,
    tasks: Tasks,
}

impl Site {
    fn now(&self) -> SystemTime {
        self.inbox.now().into()
    }
}

impl Ui {
    /// A page that **asks for no login**, and answers only to `localhost` and loopback addresses.
    pub fn new(inbox: Inbox) -> Self {
        Self { inbox, read_only: false, hosts: Vec::new(), token: None }
    }

    /// Shows everything and changes nothing, in the ledger or in a queue.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Adds a name that requests may have in their `Host` header, with any port.
    pub fn host(mut self, name: impl Into<String>) -> Self {
        self.hosts.push(name.into());
        self
    }

    /// Asks for this secret, of at least 16 characters, in a form or as a bearer token. The page then
    /// answers to any IP address as well.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Fails if the token is too short or a host is not a host name.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Result<Router<S>> {
        if self.token.as_ref().is_some_and(|token| token.chars().count() < SHORTEST_TOKEN) {
            return Err(Error::invalid(format!(
                "the page's token must have at least {SHORTEST_TOKEN} characters"
            )));
        }
        let guard = Guard::new(&self.hosts, self.token.as_deref(), self.read_only)?;
        let (counts, tasks) = Default::default();
        let site = Arc::new(Site { inbox: self.inbox, guard, counts, tasks });
        let style = ([(CONTENT_TYPE, "text/css; charset=utf-8")], include_str!("style.css"));
        let icon = ([(CONTENT_TYPE, "image/svg+xml")], include_str!("icon.svg"));
        let router = Router::new()
            .route("/", get(enter))
            .route("/style.css", get(style))
            .route("/icon.svg", get(icon))
            .route("/login", post(guard::log_in))
            .route("/overview", get(overview::overview))
            .route("/causes", get(overview::causes))
            .route("/queues", get(overview::queues))
            .route("/jobs", get(list::jobs))
            .route("/job", get(job::show))
            .route("/lookup", get(job::look_up))
            .route("/confirm", get(actions::confirm).post(actions::confirm))
            .route("/run", post(actions::run))
            .route("/amend", post(actions::amend))
            .route("/sync", post(actions::sync))
            .route("/pause", post(actions::pause))
            .route("/task", get(tasks::show).post(tasks::stop));
        let guard = axum::middleware::from_fn_with_state(site.clone(), guard::check);
        Ok(router.layer(guard).with_state(site))
    }
}

/// Mounted at `/inbox`, the root has no slash after it, and relative links would leave the mount.
async fn enter(OriginalUri(uri): OriginalUri) -> Redirect {
    Redirect::to(&match uri.path().rsplit('/').next() {
        None | Some("") => "overview".to_owned(),
        Some(mount) => format!("./{mount}/overview"),
    })
}

impl std::fmt::Debug for Ui {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Ui");
        fields.field("inbox", &self.inbox).field("read_only", &self.read_only);
        fields.field("hosts", &self.hosts).finish_non_exhaustive()
    }
}
