use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use ggml_torch::{Backend, BackendScheduler, Context, CpuOptions, Kernels, Tensor};

pub fn context(backends: &[&Backend]) -> Context {
    let mut backends: Vec<_> = backends.iter().map(|&backend| backend.clone()).collect();
    if !backends.iter().any(|backend| backend.name() == "CPU") {
        backends.push(Backend::cpu(1).unwrap());
    }
    Context::new(BackendScheduler::new(backends).unwrap())
}

pub fn free_address() -> SocketAddrV4 {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)
}

/// Starts a worker on a thread of this process.
pub fn start_worker() -> SocketAddrV4 {
    let (address, started) = (free_address(), Instant::now());
    let server = std::thread::spawn(move || Backend::serve(&[Backend::cpu(1)?], address));
    // The worker binds the port twice: once to see that it can.
    let answers = || {
        std::thread::sleep(Duration::from_millis(50));
        TcpStream::connect(address).is_ok()
    };
    while !(answers() && answers()) {
        assert!(!server.is_finished(), "{:?}", server.join());
        assert!(started.elapsed().as_secs() < 60, "the worker did not start");
    }
    address
}

pub fn worker() -> Backend {
    Backend::connect(&start_worker().to_string()).unwrap().remove(0)
}

/// A device other than the CPU: the one that `GGML_TORCH_TEST_DEVICE` names, or else a worker.
pub fn second_device() -> Backend {
    match std::env::var("GGML_TORCH_TEST_DEVICE") {
        Ok(name) => Backend::by_name(&name).unwrap(),
        Err(_) => worker(),
    }
}

/// The CPU with our kernels and with ggml's, and a second device, each with its context.
pub fn every_target() -> Vec<(Context, Backend)> {
    let cpu = |threads, kernels| Backend::cpu(CpuOptions::new().threads(threads).kernels(kernels));
    [cpu(2, Kernels::Auto).unwrap(), cpu(1, Kernels::Ggml).unwrap(), second_device()]
        .map(|backend| (context(&[&backend]), backend))
        .into()
}

/// Runs the test of this name in a process of its own, or gives `None` in that process.
pub fn in_own_process(test: &str) -> Option<Command> {
    const MARK: &str = "GGML_TORCH_TEST_ALONE";
    let emulator = std::env::var_os("GGML_TORCH_TEST_EMULATOR");
    let mut words = emulator.into_iter().chain([std::env::current_exe().unwrap().into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command.args(["--exact", test, "--nocapture"]).env(MARK, "1").env("RUST_BACKTRACE", "0");
    std::env::var_os(MARK).is_none().then_some(command)
}

/// Whether no other test shares this process. If one may, this runs the test in one of its own.
#[cfg(target_os = "linux")]
pub fn alone(test: &str) -> bool {
    let Some(mut command) = in_own_process(test) else { return true };
    // glibc's cache of small blocks scatters them, so that the heap creeps for a while.
    let output = command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").output().unwrap();
    let [out, error] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(out.contains("ok. 1 passed"), "{}\n{out}\n{error}", output.status);
    false
}

pub fn values(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

/// Within `tolerance` times the largest expected magnitude, or times 1 if that is more.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, what: impl Fn() -> String) {
    assert_eq!(actual.len(), expected.len(), "{}", what());
    let limit = tolerance * expected.iter().fold(1.0f64, |most, x| most.max(x.abs()));
    for (at, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs();
        assert!(error <= limit, "element {at} is {actual}, not {expected}: {}", what());
    }
}
