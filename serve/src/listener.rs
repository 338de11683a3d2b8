//! [`RunningServer`]: accepting connections, and stopping.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::runtime;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::state::State;
use crate::{limits, routes};

/// Threads that render, tokenize and compile requests. The model has its own.
const PREPARING_THREADS: usize = 4;
const PAUSE: Duration = Duration::from_millis(100);

/// A server that is listening. Dropping it stops the server, once running requests have finished.
#[must_use = "dropping it stops the server"]
pub struct RunningServer {
    address: SocketAddr,
    runtime: runtime::Handle,
    /// One message stops the server, and a second stops it without waiting.
    stop: UnboundedSender<()>,
    thread: Option<thread::JoinHandle<()>>,
}

impl RunningServer {
    pub(crate) fn new(socket: std::net::TcpListener, state: Arc<State>) -> io::Result<Self> {
        let mut builder = runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(PREPARING_THREADS).build()?;
        let (address, handle) = (socket.local_addr()?, runtime.handle().clone());
        socket.set_nonblocking(true)?;
        let listener = {
            let _inside = handle.enter();
            TcpListener::from_std(socket)?
        };
        let (stop, stops) = mpsc::unbounded_channel();
        let thread = thread::Builder::new().name("ggml-torch-serve".into());
        let thread = thread.spawn(move || {
            runtime.block_on(serve(listener, &state, stops));
            // Connections go first, as the engine would wait for their requests.
            drop(runtime);
        })?;
        Ok(Self { address, runtime: handle, stop, thread: Some(thread) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the process gets SIGTERM or Ctrl-C, and then lets running requests finish. A
    /// second signal ends them.
    pub fn wait(mut self) -> io::Result<()> {
        self.forward_signals()?;
        match self.thread.take().map(thread::JoinHandle::join) {
            Some(Err(_)) => Err(io::Error::other("the server's thread panicked")),
            _ => Ok(()),
        }
    }

    fn forward_signals(&self) -> io::Result<()> {
        let _inside = self.runtime.enter();
        // On Windows each signal has a type of its own.
        macro_rules! forward {
            ($($signal:expr),*) => {$({
                let (mut signal, stop) = ($signal?, self.stop.clone());
                tokio::spawn(
                    async move { while signal.recv().await.is_some() && stop.send(()).is_ok() {} },
                );
            })*};
        }
        #[cfg(unix)]
        {
            use tokio::signal::unix::{SignalKind, signal};
            forward!(signal(SignalKind::terminate()), signal(SignalKind::interrupt()));
        }
        #[cfg(windows)]
        {
            use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
            forward!(ctrl_c(), ctrl_break(), ctrl_close(), ctrl_shutdown());
        }
        Ok(())
    }
}

impl Drop for RunningServer {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            // Either fails only if the server has ended already.
            let _ = self.stop.send(());
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for RunningServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningServer").field("address", &self.address).finish_non_exhaustive()
    }
}

async fn serve(listener: TcpListener, state: &Arc<State>, mut stops: UnboundedReceiver<()>) {
    let service = TowerToHyperService::new(routes::router(state.clone()));
    let (connections, mut http) = (GracefulShutdown::new(), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(limits::READ_TIME);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = stops.recv() => break,
        };
        match accepted {
            Ok((socket, _)) => {
                // Without it a token could wait for the next. It is no reason to refuse a client.
                let _ = socket.set_nodelay(true);
                let connection = http.serve_connection(TokioIo::new(socket), service.clone());
                tokio::spawn(connections.watch(connection));
            }
            // The process may be out of file handles, until a client leaves.
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
    drop(listener);
    tokio::select! {
        () = connections.shutdown() => {}
        () = idle_for_long(state) => {}
        _ = stops.recv() => {}
    }
}

/// Ends when only clients that neither send nor read can be left.
async fn idle_for_long(state: &State) {
    let mut last_work = Instant::now();
    while last_work.elapsed() < limits::LINGER_TIME {
        tokio::time::sleep(PAUSE).await;
        if state.is_computing() {
            last_work = Instant::now();
        }
    }
}
