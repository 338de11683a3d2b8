//! The engine: whatever else runs, a request gets the answer of its single run.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use ggml_torch::model::{Engine, EngineOptions, GenerateOptions, Model, Request, Sampling};
use ggml_torch::{CancelToken, DType, Error};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::state::{assert_completes, followed, next_prompt, repetitive};
use crate::toy::{self, HYBRID, Layer, POISON, RECURRENT, SLIDING, Toy, toy};
use crate::{KINDS, alone, exactly, open, random_tokens};

const FULL: &[Layer] = &[Layer::Attention(None), Layer::Latent];

fn engine(model: Model, options: EngineOptions) -> Engine {
    Engine::new(model, &options.cache_dtype(DType::F32).capacity(5000)).unwrap()
}

/// A request that holds the engine inside each step, so that a test says what arrives when.
struct Clock {
    // It goes first, which lets the engine go.
    resume: SyncSender<()>,
    paused: Receiver<()>,
    _request: Request,
}

impl Clock {
    fn start(engine: &Engine) -> Self {
        let ((resume, resumed), (pause, paused)) = (sync_channel(1), sync_channel(1));
        let resumed = Mutex::new(resumed);
        let wait = move |_: &[u32], logits: &mut [f32]| {
            logits[1] = 1e3;
            let _ = pause.send(()).map(|()| resumed.lock().unwrap().recv());
        };
        let options = exactly(5000).sampling(Sampling::greedy().processor(wait));
        let _request = engine.submit(&[1], &options).unwrap();
        paused.recv().unwrap();
        Self { resume, paused, _request }
    }

    fn tick(&self) {
        self.resume.send(()).unwrap();
        self.paused.recv().unwrap();
    }

    /// How many steps `request` takes to its next token.
    fn wait_for(&self, request: &mut Request) -> usize {
        let steps = std::iter::repeat_with(|| poll(request).is_pending().then(|| self.tick()));
        steps.map_while(|step| step).count()
    }
}

fn poll(request: &mut Request) -> Poll<Option<u32>> {
    let item = request.poll_next(&mut Context::from_waker(Waker::noop()));
    item.map(|step| step.map(|step| step.unwrap().token))
}

struct Job {
    request: Request,
    prompt: Vec<u32>,
    options: GenerateOptions,
    streamed: Vec<u32>,
}

/// Random arrivals, departures and edits of earlier prompts. Gives the tokens that were reused.
fn crowd(model: Model, seed: u64, longest: usize) -> u64 {
    let rng = &mut Pcg64::seed_from_u64(seed);
    let options = EngineOptions::new().parallel(6).prefill_chunk(rng.random_range(20..90));
    let engine = engine(model, options.prefix_cache_bytes(600_000));
    let (model, clock) = (engine.model(), Clock::start(&engine));
    let (mut jobs, mut ended) = (Vec::<Job>::new(), Vec::new());
    let mut history = vec![(Vec::new(), Vec::new())];
    while ended.len() < 40 {
        while jobs.len() < 8 && rng.random_bool(0.3) {
            let (whole, prompt) = history[history.len().saturating_sub(6)..].choose(rng).unwrap();
            let mut prompt = next_prompt(rng, whole, prompt);
            prompt.truncate(rng.random_range(longest / 2..longest));
            let options = repetitive(*[1, 2, 9, 9, 40, 110].choose(rng).unwrap(), rng.random());
            history.push((prompt.clone(), prompt.clone()));
            let request = engine.submit(&prompt, &options).unwrap();
            jobs.push(Job { request, prompt, options, streamed: Vec::new() });
        }
        if !jobs.is_empty() && rng.random_bool(0.04) {
            jobs.remove(rng.random_range(0..jobs.len()));
        }
        clock.tick();
        let has_ended = |job: &mut Job| loop {
            match poll(&mut job.request) {
                Poll::Ready(Some(token)) => job.streamed.push(token),
                other => break other.is_ready(),
            }
        };
        for job in jobs.extract_if(.., has_ended) {
            history.push(([&job.prompt[..], &job.streamed].concat(), job.prompt.clone()));
            ended.push(job);
        }
        let stats = engine.stats();
        assert!(stats.running <= 6 && stats.prefix_cache_bytes <= 600_000, "{stats:?}");
    }
    drop((jobs, clock));
    for Job { request, prompt, options, streamed } in ended {
        let done = request.finish().unwrap();
        assert_eq!(done.tokens, streamed);
        assert_eq!(done.tokens, alone(model, &prompt, &options));
        if (model.module() as &dyn std::any::Any).is::<Toy>() {
            assert_completes(model, &prompt, &done);
        }
    }
    engine.stats().reused_tokens
}

#[test]
fn under_random_arrivals_and_departures_each_answer_equals_its_single_run() {
    let others: [&[Layer]; 2] = [FULL, &[Layer::Masked, Layer::Attention(None)]];
    for (seed, layers) in (0..).zip(crate::state::KINDS.into_iter().chain(others)) {
        assert!(crowd(toy(layers), seed, 700) > 500, "{layers:?}");
    }
}

#[test]
fn so_it_does_for_checkpoints_with_windows_and_with_long_positions() {
    for (seed, name) in (0..).zip(KINDS) {
        assert!(crowd(open(name), seed, 24) > 20, "{name}");
    }
}

#[test]
fn threads_share_an_engine() {
    for layers in [SLIDING, HYBRID, toy::SLIDING_HYBRID] {
        let engine = &engine(toy(layers), EngineOptions::new().parallel(3));
        std::thread::scope(|scope| {
            for seed in 0..5 {
                scope.spawn(move || {
                    let mut prompt = random_tokens(0, 40);
                    for turn in 0..6 {
                        prompt.extend(random_tokens(10 * seed + turn, 15));
                        let request = engine.submit(&prompt, &repetitive(20, seed)).unwrap();
                        let done = request.finish().unwrap();
                        assert_completes(engine.model(), &prompt, &done);
                        assert!(turn == 0 || done.reused_tokens >= prompt.len() - 16);
                        prompt.extend(done.tokens);
                    }
                });
            }
        });
        let stats = engine.stats();
        assert_eq!((stats.running, stats.kv_bytes, stats.generated_tokens), (0, 0, 600));
    }
}

#[test]
fn a_step_is_one_pass_and_a_long_prompt_holds_no_one_up() {
    let engine = engine(toy(FULL), EngineOptions::new().prefill_chunk(50));
    let (clock, passes) = (Clock::start(&engine), || Toy::of(engine.model()).passes());
    let mut long = engine.submit(&random_tokens(1, 1000), &exactly(9)).unwrap();
    passes();
    (0..3).for_each(|_| clock.tick());
    assert_eq!(passes(), [51; 3]);
    let mut short = engine.submit(&followed(&[], 20), &exactly(9)).unwrap();
    assert_eq!(clock.wait_for(&mut short), 2);
    assert_eq!(passes(), [51, 52]);
    assert_eq!(clock.wait_for(&mut long), 17);
}

#[test]
fn recurrent_sequences_decode_in_one_pass() {
    let engine = engine(toy(RECURRENT), EngineOptions::new());
    let clock = Clock::start(&engine);
    let _requests = [2, 3, 4].map(|seed| engine.submit(&random_tokens(seed, 9), &exactly(99)));
    (0..3).for_each(|_| clock.tick());
    Toy::of(engine.model()).passes();
    (0..40).for_each(|_| clock.tick());
    assert_eq!(Toy::of(engine.model()).passes(), [4; 40]);
}

#[test]
fn a_prefix_is_computed_once_even_for_prompts_that_arrive_together() {
    let (engine, system) = (engine(toy(FULL), EngineOptions::new()), random_tokens(1, 300));
    let ask = |own| engine.submit(&[&system[..], &[own, 5]].concat(), &exactly(3)).unwrap();
    let together = [1, 2, 3].map(ask).map(|request| request.finish().unwrap().reused_tokens);
    assert_eq!((together, ask(4).finish().unwrap().reused_tokens), ([0, 300, 300], 300));
    // Each of them kept its own conversation.
    assert_eq!(ask(1).finish().unwrap().reused_tokens, 301);
}

#[test]
fn the_least_recently_used_cache_goes_once_the_budget_is_spent() {
    // Three heads of keys and values, of 16 or 8 floats, take 192 bytes for a token.
    let engine = engine(toy(FULL), EngineOptions::new().prefix_cache_bytes(250 * 192));
    let reused = |first: u32| {
        let prompt = [&[first], &random_tokens(1, 99)[..]].concat();
        engine.submit(&prompt, &exactly(1)).unwrap().finish().unwrap().reused_tokens
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(reused), [0, 0, 99, 0, 99, 0]);
    let stats = engine.stats();
    assert_eq!((stats.prefix_cache_tokens, stats.prefix_cache_bytes), (200, 200 * 192));
    assert_eq!((stats.prompt_tokens, stats.reused_tokens), (600, 198));
}

#[test]
fn an_error_or_a_panic_spoils_no_other_request() {
    for layers in [SLIDING, HYBRID] {
        let engine = engine(toy(layers), EngineOptions::new());
        let (model, clock) = (engine.model(), Clock::start(&engine));
        let (prompt, options) = (random_tokens(1, 30), repetitive(60, 1));
        let good = engine.submit(&prompt, &options).unwrap();
        let with = |processor: fn(&[u32], &mut [f32])| {
            engine.submit(&[2], &exactly(9).sampling(Sampling::greedy().processor(processor)))
        };
        (0..9).for_each(|_| clock.tick());
        let mut bad = [
            with(|_, _| panic!("in a processor")),
            with(|_, logits| logits.fill(f32::NAN)),
            engine.submit(&POISON, &options),
        ];
        (0..9).for_each(|_| clock.tick());
        // A pass that fails once, after it has written to the caches, is no one's error.
        Toy::of(model).fails.store(true, Ordering::Relaxed);
        (0..9).for_each(|_| clock.tick());
        drop(clock);

        let errors = bad.each_mut().map(|request| {
            let request = request.as_mut().unwrap();
            let error = request.next().unwrap().unwrap_err();
            assert!(request.next().is_none());
            error.to_string()
        });
        assert_eq!(errors[0], "panicked: in a processor");
        assert!(errors[1].contains("NaN") && errors[2] == "panicked: poison", "{errors:?}");
        assert_completes(model, &prompt, &good.finish().unwrap());
    }
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_its_place() {
    let engine = engine(toy(FULL), EngineOptions::new().parallel(2).max_waiting(1));
    let (clock, cancel) = (Clock::start(&engine), CancelToken::new());
    let submit = || engine.submit(&[2], &exactly(4000));
    let running = engine.submit(&[2], &exactly(4000).cancel_on(&cancel)).unwrap();
    let waiting = submit().unwrap();
    clock.tick();
    assert!(matches!(submit(), Err(Error::QueueFull { limit: 1, .. })));
    assert_eq!((engine.stats().running, engine.stats().waiting), (2, 1));

    drop(waiting);
    let mut next = submit().unwrap();
    cancel.cancel();
    assert_eq!(clock.wait_for(&mut next), 3);
    assert!(matches!(running.finish(), Err(Error::Cancelled)));
}

#[test]
fn bad_requests_are_refused_at_once_and_an_empty_one_ends() {
    let engine = Engine::new(toy(FULL), &EngineOptions::new().capacity(4)).unwrap();
    assert!(matches!(engine.submit(&[1; 5], &exactly(1)), Err(Error::ContextFull { .. })));
    assert!(matches!(engine.submit(&[99], &exactly(1)), Err(Error::UnknownToken { .. })));
    assert!(engine.submit(&[], &exactly(1)).is_err());
    assert!(engine.submit(&[1], &exactly(0)).unwrap().finish().unwrap().tokens.is_empty());
    assert_eq!(engine.submit(&[1; 3], &exactly(9)).unwrap().count(), 2);
    assert!(Engine::new(toy(FULL), &EngineOptions::new().parallel(0)).is_err());
}

#[test]
fn a_task_is_woken_and_a_dropped_engine_finishes_its_requests() {
    struct Bell(SyncSender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let engine = engine(toy(FULL), EngineOptions::new());
    let (clock, (bell, rung)) = (Clock::start(&engine), sync_channel(1));
    let mut request = engine.submit(&[2], &exactly(50)).unwrap();
    let waker = Waker::from(Arc::new(Bell(bell)));
    assert!(request.poll_next(&mut Context::from_waker(&waker)).is_pending());
    drop((clock, engine));
    assert!(rung.try_recv().is_ok());
    assert_eq!(request.count(), 50);
}
