//! What every page has: its frame, its rendering and its failures.

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};

use super::Site;
use crate::base::{Error, ErrorKind};

pub(super) type Page = Result<Response, Failure>;

/// The fields of `frame.html`.
#[derive(Default)]
pub(super) struct Frame {
    pub title: String,
    /// The navigation entry to mark.
    pub tab: &'static str,
    pub read_only: bool,
    /// Seconds until the page reloads itself.
    pub refresh: Option<u32>,
    /// The link and title of each task that is running.
    pub running: Vec<(String, String)>,
}

impl Site {
    pub(super) fn frame(&self, tab: &'static str, title: impl Into<String>) -> Frame {
        let (read_only, running) = (self.guard.read_only, self.tasks.running());
        Frame { title: title.into(), tab, read_only, refresh: None, running }
    }
}

pub(super) fn render(template: &impl Template) -> Response {
    match template.render() {
        Ok(html) => Html(html).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

pub(super) fn capitalized(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}

pub(super) struct Failure(Error);

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage {
    frame: Frame,
    message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

pub(super) fn missing(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Missing, message)
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (status, title) = match self.0.kind() {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "That cannot be done"),
            ErrorKind::Missing => (StatusCode::NOT_FOUND, "Not found"),
            ErrorKind::Denied => (StatusCode::BAD_GATEWAY, "AWS refused"),
            ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "AWS did not answer"),
        };
        let frame = Frame { title: title.into(), ..Frame::default() };
        (status, render(&FailurePage { frame, message: self.0.to_string() })).into_response()
    }
}
