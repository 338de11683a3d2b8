//! The figures of docs/serving.md.
//!
//! `cargo bench --features grammar --bench serving -- MODEL [clients|pause|memory|schema|resume]...`

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context as _, Result, bail, ensure};
use ggml_torch::Context;
use ggml_torch::model::{Engine, EngineOptions, GenerateOptions, Grammar, Model, Request, Session};
use ggml_torch::text::{Chat, Tokenizer};

const CLIENTS: usize = 16;
const STAGGER: Duration = Duration::from_millis(100);

fn main() -> Result<()> {
    let mut args = env::args().skip(1).filter(|arg| arg != "--bench");
    let path = args.next().context("name a model, and what to measure")?;
    for name in args {
        let model = Model::open(&Context::cpu()?, &path)?;
        // The weights are read from the disk here.
        model.generate(&prompt(99, 64), 2)?;
        match &*name {
            "clients" => clients(model)?,
            "pause" => pause(model)?,
            "memory" => memory(model)?,
            "schema" => schema(&model, &Tokenizer::open(&path)?)?,
            "resume" => resume(&model)?,
            _ => bail!("there is no measurement named {name:?}"),
        }
    }
    Ok(())
}

/// No two clients' prompts start alike.
fn prompt(client: usize, length: usize) -> Vec<u32> {
    (0..length).map(|position| (100 + 200 * client + position) as u32).collect()
}

fn exactly(count: usize) -> GenerateOptions {
    GenerateOptions::new().ignore_eos(true).max_tokens(count)
}

fn engine(model: Model) -> Result<Engine> {
    Ok(Engine::new(model, &EngineOptions::new().parallel(CLIENTS + 1).prefix_cache_bytes(0))?)
}

/// When each token of `request` came.
fn arrivals(request: Request) -> Result<Vec<Instant>> {
    request.map(|step| Ok(step.map(|_| Instant::now())?)).collect()
}

/// Generated tokens a second, prompts included in the time: one client at a time, and staggered.
fn clients(model: Model) -> Result<()> {
    let engine = &engine(model)?;
    let ask = |client: usize| {
        let (read, written) = (8 + client * 7 % 16, 48 + client * 5 % 16 * 4);
        arrivals(engine.submit(&prompt(client, read), &exactly(written))?)
    };
    let rate = |replies: &[Vec<Instant>], start: Instant| {
        replies.iter().map(Vec::len).sum::<usize>() as f64 / start.elapsed().as_secs_f64()
    };
    // These two have the mean lengths.
    let start = Instant::now();
    let alone = rate(&[ask(2)?, ask(1)?], start);

    let start = Instant::now();
    let replies = thread::scope(|scope| {
        let client = |client| {
            scope.spawn(move || {
                thread::sleep(STAGGER * client as u32);
                ask(client)
            })
        };
        let threads = Vec::from_iter((0..CLIENTS).map(client));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    let together = rate(&replies, start);
    let from = replies.iter().map(|times| times[0]).max().unwrap();
    let to = replies.iter().map(|times| times[times.len() - 1]).min().unwrap();
    let within = replies.iter().flatten().filter(|&&time| from < time && time <= to).count();
    println!(
        "one client: {alone:.1} tokens/s; {CLIENTS} clients: {together:.1} ({:.2} times), and {:.1} while all decode",
        together / alone,
        within as f64 / (to - from).as_secs_f64()
    );
    Ok(())
}

/// The longest that a running reply waits for a token while a prompt of 2,000 is read.
fn pause(model: Model) -> Result<()> {
    let engine = engine(model)?;
    let submit = |client| engine.submit(&prompt(client, 8), &exactly(28));
    let mut running = (0..CLIENTS).map(submit).collect::<Result<Vec<_>, _>>()?;
    running.iter_mut().try_for_each(|request| request.nth(2).unwrap().map(drop))?;
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(running.into_iter().map(|each| scope.spawn(|| arrivals(each))));
        let start = Instant::now();
        let end = arrivals(engine.submit(&prompt(CLIENTS, 2000), &exactly(1))?)?[0];
        let mut longest = Duration::ZERO;
        for thread in threads {
            let times = thread.join().unwrap()?;
            ensure!(times.last() > Some(&end), "a reply ended before the prompt was read");
            longest = times.windows(2).map(|pair| pair[1] - pair[0]).fold(longest, Duration::max);
        }
        let share = 100.0 * longest.div_duration_f64(end - start);
        println!("the prompt: {:.2?}; the longest pause: {longest:.2?} ({share:.1}%)", end - start);
        Ok(())
    })
}

/// How much the process grows for one long prompt among short ones, against the caches' tokens.
fn memory(model: Model) -> Result<()> {
    let resident = || -> Result<f64> {
        let status = fs::read_to_string("/proc/self/status")?;
        let line =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("Linux")?;
        Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? * 1024.0)
    };
    let (engine, before) = (engine(model)?, resident()?);
    let length = |client| if client == 0 { 2000 } else { 16 * client };
    let submit = |client| engine.submit(&prompt(client, length(client)), &exactly(1000));
    let mut running = (0..CLIENTS).map(submit).collect::<Result<Vec<_>, _>>()?;
    running.iter_mut().try_for_each(|request| request.nth(8).unwrap().map(drop))?;
    let (stats, grown) = (engine.stats(), resident()? - before);
    println!(
        "{} tokens of {:.1} MB: the process grew by {:.1} MB ({:.2} times)",
        stats.kv_tokens,
        stats.kv_bytes as f64 / 1e6,
        grown / 1e6,
        grown / stats.kv_bytes as f64
    );
    Ok(())
}

/// Decoding with a schema and without, token by token in turn, so that both meet the same noise.
fn schema(model: &Model, tokenizer: &Tokenizer) -> Result<()> {
    let schema = r#"{"type": "array", "minItems": 20, "items": {"type": "object", "properties": {
        "name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "maximum": 120},
        "job": {"enum": ["cook", "pilot"]}}, "required": ["name", "age", "job"], "additionalProperties": false}}"#;
    let [first, second] =
        [(); 2].map(|()| (Instant::now(), Grammar::json_schema(tokenizer, schema), Instant::now()));
    println!("compiling: {:.1?}, and again {:.1?}", first.2 - first.0, second.2 - second.0);
    let prompt = tokenizer.encode_chat(Chat::new().push("user", "List twenty people as JSON."))?;
    let (options, mut sessions) =
        (exactly(300).tokenizer(tokenizer), [(); 2].map(|()| Session::new(model)));
    let [free, held] = &mut sessions;
    let mut free = free.generate(&prompt, &options)?;
    let mut held = held.generate(&prompt, &options.constraint(second.1?))?;
    while free.next().zip(held.next()).is_some() {}
    let [free, held] = [free.finish()?, held.finish()?]
        .map(|done| (done.tokens.len() - 1) as f64 / done.decode_time.as_secs_f64());
    println!(
        "free: {free:.1} tokens/s; with a schema: {held:.1} ({:.1}% less)",
        100.0 * (1.0 - held / free)
    );
    Ok(())
}

fn resume(model: &Model) -> Result<()> {
    let (folder, tokens) = (tempfile::tempdir()?, prompt(0, 1024));
    let (path, mut session, start) =
        (folder.path().join("session"), Session::new(model), Instant::now());
    session.prefill(&tokens)?;
    let reading = start.elapsed();
    session.save(&path)?;
    let (mut session, start) = (Session::new(model), Instant::now());
    session.load(&path)?;
    let loading = start.elapsed();
    ensure!(session.generate(&tokens, &exactly(1))?.finish()?.reused_tokens == 1023);
    let ratio = reading.div_duration_f64(loading);
    println!(
        "reading 1,024 tokens: {reading:.2?}; resuming them: {loading:.1?} ({ratio:.0} times as fast)"
    );
    Ok(())
}
