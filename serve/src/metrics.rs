//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::state::State;

const BUCKET_SECONDS: [f64; 9] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, f64::INFINITY];

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// By route and status.
    responses: BTreeMap<(String, u16), u64>,
    /// How many first tokens took at most each of [`BUCKET_SECONDS`].
    first_tokens: [u64; BUCKET_SECONDS.len()],
    first_token_seconds: f64,
}

impl Metrics {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_response(&self, route: String, status: u16) {
        *self.counts().responses.entry((route, status)).or_default() += 1;
    }

    pub fn time_first_token(&self, time: Duration) {
        let (mut counts, seconds) = (self.counts(), time.as_secs_f64());
        counts.first_token_seconds += seconds;
        for (count, bound) in counts.first_tokens.iter_mut().zip(BUCKET_SECONDS) {
            *count += u64::from(seconds <= bound);
        }
    }

    pub fn render(&self, state: &State) -> String {
        let mut text = String::new();
        for (name, help, value) in plain_numbers(state) {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &family(name, kind, help, [format!(" {value}")]);
        }
        let counts = self.counts();
        let responses = counts.responses.iter().map(|((route, status), count)| {
            format!("{{route=\"{route}\",status=\"{status}\"}} {count}")
        });
        text += &family("http_responses_total", "counter", "Responses that were begun.", responses);

        let buckets = BUCKET_SECONDS.iter().zip(counts.first_tokens).map(|(bound, count)| {
            format!("_bucket{{le=\"{}\"}} {count}", bound.to_string().replace("inf", "+Inf"))
        });
        let ([.., count], sum) = (counts.first_tokens, counts.first_token_seconds);
        let samples = buckets.chain([format!("_sum {sum}"), format!("_count {count}")]);
        let help = "From joining the engine's queue to the first token.";
        text + &family("time_to_first_token_seconds", "histogram", help, samples)
    }
}

fn plain_numbers(state: &State) -> Vec<(&'static str, &'static str, u64)> {
    let open = state.open_requests() as u64;
    let mut numbers = vec![("open_requests", "Requests that run or wait.", open)];
    if let Some(stats) = state.generator.as_ref().map(|generator| generator.engine.stats()) {
        numbers.extend([
            ("running_sequences", "Sequences in the batch.", stats.running as u64),
            ("waiting_sequences", "Sequences that wait to join it.", stats.waiting as u64),
            ("kv_cache_tokens", "Tokens that running sequences hold.", stats.kv_tokens as u64),
            ("kv_cache_bytes", "The memory of those tokens.", stats.kv_bytes as u64),
            ("prefix_cache_tokens", "Tokens kept for reuse.", stats.prefix_cache_tokens as u64),
            ("prefix_cache_bytes", "The memory of those tokens.", stats.prefix_cache_bytes as u64),
            ("prompt_tokens_total", "Tokens of prompts.", stats.prompt_tokens),
            ("cached_tokens_total", "Tokens of prompts that were reused.", stats.reused_tokens),
            ("generated_tokens_total", "Tokens that were generated.", stats.generated_tokens),
            ("passes_total", "Passes through the model.", stats.passes),
        ]);
    }
    numbers
}

/// Each sample is what follows the name on its line.
fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = String>) -> String {
    let name = format!("ggml_torch_{name}");
    let lines = String::from_iter(samples.into_iter().map(|sample| format!("{name}{sample}\n")));
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")
}
