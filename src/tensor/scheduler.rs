//! Explicit control over evaluation.

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::JoinHandle;

use super::{Context, Tensor};
use crate::backend::{Backend, CancelToken, GraphInfo, Scheduler, lock};
use crate::graph::{Executor, Node, Operand, Request, pending_nodes};
use crate::{Error, Result};

/// Runs a [`Context`]'s graphs on a list of backends. Every evaluation goes through it.
///
/// An op runs where its weights are, and otherwise where its inputs are. What a device lacks runs
/// on the CPU, and values are copied between backends as needed. The methods that take tensors
/// are reached through [`Context::scheduler`].
///
/// ```
/// use ggml_torch::{Backend, BackendScheduler, Context};
///
/// let ctx = Context::new(BackendScheduler::new([Backend::best()?])?);
/// let y = ctx.randn((64, 64)).softmax(-1).sum(..);
/// println!("{}", ctx.scheduler().allocate([&y])?);
/// ctx.scheduler().compute_async([&y])?.wait()?;
/// assert!((y.item::<f32>()? - 64.0).abs() < 1e-3);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub struct BackendScheduler {
    backends: Vec<Backend>,
    executor: Mutex<Executor>,
    callback: Mutex<Option<Arc<Callback>>>,
}

type Callback = dyn Fn(&str, &Tensor) -> bool + Send + Sync;

impl BackendScheduler {
    /// A scheduler over at most 16 `backends`, in order of priority.
    ///
    /// The CPU always goes last, and is added with its default settings if it is missing.
    pub fn new(backends: impl IntoIterator<Item = Backend>) -> Result<Self> {
        let scheduler = Scheduler::new(backends)?;
        let backends = scheduler.backends().to_vec();
        Ok(Self { backends, executor: Executor::new(scheduler).into(), callback: None.into() })
    }

    /// The backends in order of priority, ending with the CPU.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    /// Takes the working memory for the largest graph to come, that of `tensors`, so that a
    /// shortage shows now and smaller graphs need not allocate. Nothing is computed.
    pub fn reserve<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        self.allocate(tensors).map(drop)
    }

    /// Plans the graph of `tensors` and gives it its memory, so that computing them next only runs
    /// it. Nothing is computed. The graph must have from 1 to 8,192 pending ops.
    ///
    /// Of a graph that a device must run in pieces, this plans the first.
    pub fn allocate<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<GraphInfo> {
        let tensors = Vec::from_iter(tensors);
        let roots = self.roots(&tensors)?;
        self.executor().allocate(&roots)
    }

    /// The graph that was last allocated or computed.
    pub fn last_graph(&self) -> Option<GraphInfo> {
        self.executor().describe()
    }

    /// Computes `tensors` in one run. [`Context::eval`] is short for this.
    pub fn compute<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        self.evaluate(&Vec::from_iter(tensors), Request::default())
    }

    /// Starts to compute `tensors` on another thread. Reading one of them waits for it.
    pub fn compute_async<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Evaluation> {
        let tensors = Vec::from_iter(tensors);
        self.roots(&tensors)?;
        let owned: Vec<Tensor> = tensors.into_iter().cloned().collect();
        let cancel = CancelToken::new();
        let watched = cancel.clone();
        let run = move || owned.first().map_or(Ok(()), |x| x.context.eval_until(&owned, &watched));
        let thread = std::thread::Builder::new().name("ggml-torch-eval".into()).spawn(run);
        let thread = thread.map_err(|cause| Error::Backend(format!("no new thread: {cause}")))?;
        Ok(Evaluation { thread, cancel })
    }

    /// Has the op that made `tensor` run on `backend`, if that has the op, and keeps its value there.
    ///
    /// It is an error if `tensor` has its value already: [`Tensor::to_device`] copies one.
    pub fn set_tensor_backend(&self, tensor: &Tensor, backend: &Backend) -> Result<()> {
        self.roots(&[tensor])?;
        if !tensor.view.node.pin(self.position(backend)?) {
            let reason = "set_tensor_backend: the tensor has its value already, so use to_device";
            return Err(Error::InvalidArgument(reason.into()));
        }
        Ok(())
    }

    /// Where `tensor`'s value is, or is set to be. `None` while that is still to be decided.
    pub fn tensor_backend(&self, tensor: &Tensor) -> Option<Backend> {
        let (node, backends) = (&tensor.view.node, tensor.context.backends());
        match node.value() {
            Some(value) => value.backend().or(backends.last()).cloned(),
            None => node.pinned().map(|at| backends[at].clone()),
        }
    }

    /// Shows `callback` each op of every later evaluation, in order: its name and its result.
    ///
    /// The result is computed by itself only if the callback reads it. Returning `false` stops the
    /// evaluation with [`Error::Cancelled`]. The names are for people, and may change.
    pub fn set_eval_callback(
        &self,
        callback: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static,
    ) {
        let _earlier = lock(&self.callback).replace(Arc::new(callback));
    }

    /// Removes the [callback](Self::set_eval_callback).
    pub fn clear_eval_callback(&self) {
        let _earlier = lock(&self.callback).take();
    }

    pub(super) fn evaluate(&self, tensors: &[&Tensor], request: Request<'_>) -> Result<()> {
        let roots = self.roots(tensors)?;
        if roots.is_empty() {
            return Ok(());
        }
        crate::graph::Custom::check_not_running()?;
        if tensors[0].context.detects_anomalies() {
            return tensors[0].context.run_checked(&roots, request);
        }
        let callback = lock(&self.callback).clone();
        if let Some(callback) = callback {
            show_ops(&roots, &tensors[0].context, &*callback)?;
        }
        self.executor().evaluate(&roots, request)?;
        tensors[0].context.backlog().note_evaluation();
        Ok(())
    }

    /// The [executor](Self::executor), unless an evaluation is under way.
    pub(super) fn idle_executor(&self) -> Option<MutexGuard<'_, Executor>> {
        match self.executor.try_lock() {
            Ok(executor) => Some(executor),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Holding it keeps evaluations out.
    pub(super) fn executor(&self) -> MutexGuard<'_, Executor> {
        lock(&self.executor)
    }

    pub(super) fn position(&self, backend: &Backend) -> Result<usize> {
        self.backends.iter().position(|each| each == backend).ok_or_else(|| {
            let (name, all) = (backend.name(), &self.backends);
            Error::InvalidArgument(format!("{name} is not among the context's backends, {all:?}"))
        })
    }

    /// The nodes of those of `tensors` that have no value yet.
    fn roots<'a>(&self, tensors: &[&'a Tensor]) -> Result<Vec<&'a Arc<Node>>> {
        if let Some(other) = tensors.iter().find(|x| !std::ptr::eq(x.context.scheduler(), self)) {
            return Err(other.in_another_context());
        }
        Ok(tensors.iter().filter(|x| x.is_pending()).map(|x| &x.view.node).collect())
    }
}

fn show_ops(roots: &[&Arc<Node>], context: &Context, callback: &Callback) -> Result<()> {
    thread_local! {
        /// Set during a callback, whose own evaluations are not shown to it.
        static SHOWING: Cell<bool> = const { Cell::new(false) };
    }
    struct Done;
    impl Drop for Done {
        fn drop(&mut self) {
            SHOWING.set(false);
        }
    }
    if SHOWING.replace(true) {
        return Ok(());
    }
    let _done = Done;
    let show = |node: Arc<Node>| {
        let name = node.op.describe();
        callback(&name, &Tensor { view: Operand::whole(node), context: context.clone() })
    };
    if pending_nodes(roots).into_iter().all(show) { Ok(()) } else { Err(Error::Cancelled) }
}

impl fmt::Debug for BackendScheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackendScheduler").field("backends", &self.backends).finish_non_exhaustive()
    }
}

/// An evaluation that [`BackendScheduler::compute_async`] has started. Dropping it lets it finish.
#[derive(Debug)]
#[must_use]
pub struct Evaluation {
    thread: JoinHandle<Result<()>>,
    cancel: CancelToken,
}

impl Evaluation {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Asks it to stop. The tensors stay valid, and can be evaluated later.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Waits for the end, and gives the outcome.
    pub fn wait(self) -> Result<()> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
    use std::time::Duration;

    use crate::model::{CausalLm, Model, Session};
    use crate::nn::{KvCache, Module};
    use crate::{AttentionOptions, Backend, BackendScheduler, Context, DType, Tensor};

    /// Keeps state, and keys that a later layer shares.
    #[derive(Module)]
    struct Hybrid;

    impl CausalLm for Hybrid {
        fn forward(&self, tokens: &Tensor, _: &Tensor, cache: &mut KvCache) -> Tensor {
            let mut x =
                (tokens.to(DType::F32).unsqueeze(-1) + tokens.context().ones(32)).unsqueeze(1);
            x += cache.layer(0).state(0).unwrap_or_else(|| x.clone());
            cache.layer(0).set_state(0, x.tanh());
            let x = cache.layer(1).attend(&x, &x, &x);
            let x = cache.layer(1).attend_shared(&x, &AttentionOptions::new());
            cache.layer(2).attend_latent(&x, &x, 32, &AttentionOptions::new()).squeeze(1)
        }

        fn logits(&self, hidden: &Tensor) -> Tensor {
            hidden.clone()
        }

        fn vocab_size(&self) -> usize {
            32
        }

        fn context_length(&self) -> usize {
            64
        }
    }

    /// Starts a worker on a thread of this process.
    fn worker() -> Backend {
        let port =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        std::thread::spawn(move || Backend::serve(&[Backend::cpu(1)?], address));
        let connect = |_| {
            std::thread::sleep(Duration::from_millis(100));
            Backend::connect(&address.to_string()).ok()
        };
        (0..600).find_map(connect).expect("the worker starts").remove(0)
    }

    #[test]
    fn the_recurrent_ops_keep_their_plan_on_any_device() {
        [Backend::cpu(1).unwrap(), worker()].iter().for_each(recurrent_ops_keep_their_plan);
    }

    fn recurrent_ops_keep_their_plan(device: &Backend) {
        let ctx = Context::new(BackendScheduler::new([device.clone()]).unwrap());
        let (weight, gate) = (ctx.ones((8, 4)).sent_to(device).unwrap(), ctx.ones((1, 1, 2)));
        let mut states = [ctx.zeros((1, 3, 8)), ctx.zeros((1, 2, 4, 4)), ctx.zeros((1, 2, 4, 4))];
        let plans = [(); 8].map(|()| {
            let y = {
                let x = ctx.randn((1, 1, 8)).to_device(device);
                let (x, past) = x.causal_conv1d(&weight, None, &states[0]);
                let x = x.reshape((1, 1, 2, 4));
                let (x, delta) = x.gated_delta_rule(&x, &x, &gate, &gate, &states[1]);
                let (y, selective) =
                    x.selective_scan(&gate, &gate.flatten(0, 2), &x, &x, &states[2]);
                states = [past, delta, selective];
                y
            };
            y.to_vec::<f32>().unwrap();
            assert!(!states.iter().any(Tensor::is_pending));
            ctx.scheduler().executor().plans_made
        });
        assert_eq!(plans[2], plans[7], "{device:?}");
    }

    #[derive(Module)]
    struct Recurrent(Tensor);

    impl CausalLm for Recurrent {
        fn forward(&self, tokens: &Tensor, _: &Tensor, cache: &mut KvCache) -> Tensor {
            let x = tokens.embedding(&self.0);
            let state = (cache.layer(0).state(0).unwrap_or_else(|| x.clone()) + x).tanh();
            cache.layer(0).set_state(0, state.clone());
            state
        }

        fn logits(&self, hidden: &Tensor) -> Tensor {
            hidden.linear(&self.0, None)
        }

        fn vocab_size(&self) -> usize {
            32
        }

        fn context_length(&self) -> usize {
            128
        }
    }

    #[test]
    fn a_device_plans_anew_only_when_a_session_keeps_a_snapshot() {
        let device = worker();
        let ctx = Context::new(BackendScheduler::new([device.clone()]).unwrap());
        let model = Model::new(&ctx, Recurrent(ctx.randn((32, 8)).sent_to(&device).unwrap()));
        let mut session = Session::new(&model);
        (0..100).for_each(|at| drop(session.feed(&[at % 32]).unwrap()));
        let plans = ctx.scheduler().executor().plans_made;
        assert!(plans < 10, "{plans}");
    }

    #[test]
    fn models_and_small_graphs_that_take_turns_keep_their_plans() {
        for device in [Backend::cpu(1).unwrap(), worker()] {
            let ctx = Context::new(BackendScheduler::new([device.clone()]).unwrap());
            let tables = [8, 16].map(|width| ctx.randn((32, width)).sent_to(&device).unwrap());
            let token = |table: &Tensor, count: usize| {
                let ids = ctx.tensor(&vec![3; count], count).unwrap();
                let logits = ids.embedding(table).linear(table, None);
                let values = logits.to_vec::<f32>().unwrap();
                (values, logits.argmax(-1).to_vec::<i64>().unwrap())
            };
            let round = || {
                let results = [1, 2, 3].map(|count| tables.each_ref().map(|x| token(x, count)));
                (results, ctx.scheduler().executor().plans_made)
            };
            let [first, _, third, fourth] = [(); 4].map(|()| round());
            assert_eq!((&first.0, third.1), (&fourth.0, fourth.1), "{device:?}");
        }
    }

    #[test]
    fn plans_are_few_and_survive_the_growth_of_working_memory() {
        let ctx = Context::cpu().unwrap();
        let plans_after = |len: usize| {
            let twice = ctx.arange(len).flip(0).cumsum(0).amax(..) * 2;
            assert_eq!(twice.item::<i64>().unwrap() as usize, len * (len - 1));
            ctx.scheduler().executor().plans_made
        };
        let before = [100, 100_000, 100, 100_000].map(plans_after)[3];
        assert_eq!([100, 100_000].map(plans_after), [before; 2]);
        let after_many = (2..50).map(plans_after).max().unwrap();
        assert_eq!([48, 100].map(plans_after), [after_many, after_many + 1]);
    }

    #[test]
    fn steady_decoding_keeps_its_plan_and_copies_no_cache() {
        let ctx = Context::cpu().unwrap();
        let llama = Model::open(&ctx, "tests/data/generation/model.gguf").unwrap();
        for model in [llama, Model::new(&ctx, Hybrid)] {
            let mut session = Session::new(&model);
            let mut decode = |token| {
                session.feed(&[token]).unwrap().eval().unwrap();
                let executor = ctx.scheduler().executor();
                (executor.plans_made, executor.writes())
            };
            let (plans, writes) = [1, 2, 3].map(&mut decode)[2].clone();
            assert!(!writes.is_empty() && writes.iter().all(|&in_place| in_place));
            (4..20).for_each(|token| assert_eq!(decode(token), (plans, writes.clone())));
        }
    }
}
