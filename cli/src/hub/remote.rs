//! Lists and downloads the files of a repository on the hub.
//!
//! hf-hub's own download wants an ETag in answer to a ranged request, which mirrors leave out.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use hf_hub::api::RepoInfo;
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::{Agent, RedirectAuthHeaders};

use super::setting;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A mirror may fetch a whole file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

/// The latest revision of a repository.
pub struct Remote {
    pub commit: String,
    pub files: Vec<String>,
    repo: ApiRepo,
    agent: Agent,
    token: Option<String>,
}

impl Remote {
    pub fn connect(cache: &Cache, id: &str) -> Result<Self> {
        let token = setting("HF_TOKEN").or_else(|| Cache::from_env().token());
        let mut api = ApiBuilder::from_cache(cache.clone()).with_token(token.clone());
        if let Some(endpoint) = setting("HF_ENDPOINT") {
            api = api.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        let api = api.build()?;
        let listing = api.model(id.to_owned()).info_request().timeout(CONNECT_TIMEOUT).call();
        let RepoInfo { siblings, sha } = listing.map_err(explain)?.into_json()?;
        ensure!(sha.chars().all(|c| c.is_ascii_hexdigit()), "{sha:?} is not a commit");

        let agent = ureq::builder()
            .try_proxy_from_env(true)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(CONNECT_TIMEOUT)
            .timeout_read(READ_TIMEOUT);
        Ok(Self {
            repo: api.repo(Repo::with_revision(id.to_owned(), RepoType::Model, sha.clone())),
            commit: sha,
            files: siblings.into_iter().map(|file| file.rfilename).collect(),
            agent: agent.build(),
            token,
        })
    }

    /// Downloads `name` unless `path` exists, going on from where an earlier attempt stopped.
    pub fn download(&self, name: &str, path: &Path) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut partial = path.as_os_str().to_owned();
        partial.push(".incomplete");
        let mut file = File::options().append(true).create(true).open(&partial)?;
        // Another process may be fetching the same file.
        file.lock()?;
        if path.exists() {
            return Ok(());
        }

        // The last byte is fetched again, since a range that starts at the end is an error.
        let held = file.metadata()?.len().saturating_sub(1);
        let mut request = self.agent.get(&self.repo.url(name)).set("Accept-Encoding", "identity");
        if held > 0 {
            request = request.set("Range", &format!("bytes={held}-"));
        }
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        let response = request.call().map_err(explain)?;
        let start = if response.status() == 206 { held } else { 0 };
        file.set_len(start)?;

        let length = response.header("Content-Length").and_then(|n| n.parse::<u64>().ok());
        let style = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let bar = ProgressBar::new(start + length.unwrap_or(0))
            .with_style(ProgressStyle::with_template(style)?)
            .with_message(name.escape_debug().to_string())
            .with_position(start);
        std::io::copy(&mut bar.wrap_read(response.into_reader()), &mut file)?;
        file.sync_all()?;
        Ok(fs::rename(&partial, path)?)
    }
}

fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Status(status @ (401 | 403 | 404), _) => {
            anyhow!(
                "it does not exist, or it is private or gated and needs HF_TOKEN (HTTP {status})"
            )
        }
        // ureq's message already has its causes.
        other => anyhow!("{other}"),
    }
}
