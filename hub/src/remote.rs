//! Requests to the hub, which are repeated while it is busy.

use std::io::Read;
use std::thread;
use std::time::Duration;

use ureq::{Agent, AgentBuilder, ErrorKind, RedirectAuthHeaders, Request, Response};
use url::Url;

use crate::error::{Failure, Result};
use crate::listing::{Expected, Listing};
use crate::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A mirror may fetch a whole file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const ATTEMPTS: u32 = 5;
/// The pause after a first failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(305);

/// Why one attempt failed.
pub enum Setback {
    /// Another may work, after the pause that the hub asks for, if it does.
    Passing(String, Option<Duration>),
    Lasting(Failure),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Lasting(failure)
    }
}

impl From<ureq::Error> for Setback {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Status(status @ (401 | 403 | 404), _) => Self::Lasting(Failure(format!(
                "it does not exist, or it is private or gated and needs HF_TOKEN (HTTP {status})"
            ))),
            ureq::Error::Status(status @ (408 | 429 | 500 | 502..=504), response) => {
                Self::Passing(format!("the hub is busy (HTTP {status})"), asked_pause(&response))
            }
            // ureq's message already has its causes.
            other if other.kind() == ErrorKind::Io => Self::Passing(other.to_string(), None),
            other => Self::Lasting(Failure(other.to_string())),
        }
    }
}

/// From `Retry-After: 7`, or from the hub's own `RateLimit: "api";r=0;t=7`.
fn asked_pause(response: &Response) -> Option<Duration> {
    let reset =
        || response.header("RateLimit")?.split(';').find_map(|p| p.trim().strip_prefix("t="));
    response.header("Retry-After").or_else(reset)?.trim().parse().ok().map(Duration::from_secs)
}

pub fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Setback>) -> Result<T> {
    let mut failures = 0;
    loop {
        let (reason, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Setback::Lasting(failure)) => return Err(failure),
            Err(Setback::Passing(reason, asked)) => (reason, asked),
        };
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << failures));
        failures += 1;
        if failures == ATTEMPTS || pause > LONGEST_PAUSE {
            return Err(Failure(reason));
        }
        log::warn!("{reason}; trying again in {pause:?}");
        thread::sleep(pause);
    }
}

/// One repository on the hub.
pub struct Remote<'a> {
    id: &'a str,
    endpoint: Url,
    token: Option<&'a str>,
    agent: Agent,
}

impl<'a> Remote<'a> {
    pub fn new(settings: &'a Settings, id: &'a str) -> Result<Self> {
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| !url.cannot_be_a_base());
        let invalid =
            || Failure(format!("HF_ENDPOINT is {:?}, which is no URL", settings.endpoint));
        let (endpoint, token) = (endpoint.ok_or_else(invalid)?, settings.token.as_deref());
        Ok(Self { id, endpoint, token, agent: agent().build() })
    }

    /// The latest commit.
    pub fn listing(&self) -> Result<Listing> {
        let path = format!("api/models/{}/revision/main", self.id);
        with_retries(|| {
            let request = self.request(&self.agent, "GET", &path).query("blobs", "true");
            let mut json = Vec::new();
            let read =
                request.timeout(CONNECT_TIMEOUT).call()?.into_reader().read_to_end(&mut json);
            let listing =
                read.map_err(|error| error.to_string()).and_then(|_| Listing::parse(&json));
            listing.map_err(|why| {
                Setback::Passing(format!("the list of files is damaged: {why}"), None)
            })
        })
    }

    /// What the headers say of a file, for a mirror whose listing has no hashes.
    pub fn describe(&self, commit: &str, name: &str) -> Result<Expected> {
        // After a redirection to storage, the ETag is no longer the content's hash.
        let agent = agent().redirects(0).build();
        with_retries(|| match self.file(&agent, "HEAD", commit, name).call() {
            Ok(response) => Ok(described_by(&response)),
            Err(error @ ureq::Error::Status(429, _)) => Err(error.into()),
            // If more than the method is at fault, the download will say so.
            Err(_) => Ok(Expected::default()),
        })
    }

    pub fn get(&self, commit: &str, name: &str) -> Request {
        self.file(&self.agent, "GET", commit, name)
    }

    fn file(&self, agent: &Agent, method: &str, commit: &str, name: &str) -> Request {
        let path = format!("{}/resolve/{commit}/{name}", self.id);
        self.request(agent, method, &path).set("Accept-Encoding", "identity")
    }

    fn request(&self, agent: &Agent, method: &str, path: &str) -> Request {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        let request = agent.request_url(method, &url);
        match self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

/// What the hub's own answer says of the file that was asked for.
pub fn described_by(response: &Response) -> Expected {
    let direct = |name| response.header(name).filter(|_| response.status() == 200);
    let size = response.header("X-Linked-Size").or(direct("Content-Length"));
    let tag = response.header("X-Linked-Etag").or(direct("ETag"));
    Expected::new(size.and_then(|size| size.parse().ok()), tag)
}

fn agent() -> AgentBuilder {
    ureq::builder()
        .try_proxy_from_env(true)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(CONNECT_TIMEOUT)
        .timeout_read(READ_TIMEOUT)
}
