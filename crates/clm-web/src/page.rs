//! The files that the binary carries: the status page, and the description of the API.

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use clm_engine::status::Snapshot;
use include_dir::{Dir, include_dir};

use crate::Web;
use crate::status::challenge;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/page");
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

fn serve(name: &str, body: impl IntoResponse) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        Some("json") => "application/json",
        _ => "text/plain; charset=utf-8",
    };
    let headers = [
        ("content-type", kind),
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("cache-control", "no-cache"),
        ("vary", "accept"),
    ];
    (headers, body).into_response()
}

fn summary(snapshot: &Snapshot) -> String {
    let problems = snapshot.problems.values().map(|problem| format!("problem: {problem}\n"));
    let lines: String = problems.chain(snapshot.clusters.iter().map(|cluster| format!("{cluster}\n"))).collect();
    format!("clm: {} clusters\n\n{lines}", snapshot.clusters.len())
}

/// The page holds a line for each cluster, for whoever runs no script. `Accept: text/plain` gives those alone.
/// Whoever may not read gets the page with the reason in their place, and can sign in there.
pub async fn index(State(web): State<Web>, headers: HeaderMap) -> Response {
    let snapshot = web.controller.status.borrow().clone();
    let (status, text) = match web.access.check_reading(&headers) {
        Ok(()) => (StatusCode::OK, summary(&snapshot)),
        Err((status, why)) => (status, format!("{why}\n")),
    };
    let content = if headers.get("accept").is_some_and(|accept| accept.as_bytes().starts_with(b"text/plain")) {
        serve("summary.txt", text)
    } else {
        let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        serve("index.html", include_str!("../page/index.html").replace("{{summary}}", &format!("\n{escaped}")))
    };
    (status, challenge(status), content).into_response()
}

pub async fn asset(Path(name): Path<String>) -> Response {
    FILES.get_file(&name).map_or(StatusCode::NOT_FOUND.into_response(), |file| serve(&name, file.contents()))
}

pub async fn openapi() -> Response {
    serve("openapi.json", include_str!("../openapi.json"))
}
