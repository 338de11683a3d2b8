//! Devices of other machines, through ggml's RPC backend.

use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use ggml_torch_sys as sys;

use super::runtime::{exported, registry, text};
use super::watchdog::Watchdog;
use super::{Backend, CpuOptions};
use crate::{Error, Result};

/// How long a worker may take to accept a connection, and then to answer.
const PATIENCE: Duration = Duration::from_secs(3);

impl Backend {
    /// The devices of the worker at `address`, which is `HOST:PORT`.
    ///
    /// A worker that is absent, busy or of another version is an error. **Losing a worker later
    /// ends the process** with a message and exit status 1, since ggml cannot recover from it.
    ///
    /// So does a worker that stalls: for 60 seconds, or as many as `GGML_TORCH_WORKER_TIMEOUT`
    /// says, and one more for each 10^10 multiply-adds of the largest graph so far.
    pub fn connect(address: &str) -> Result<Vec<Self>> {
        let _registry = registry()?;
        // SAFETY: the registry is locked, and the type repeats the declaration in ggml-rpc.h.
        let add_server: sys::RpcAddServer =
            unsafe { exported(rpc_backend()?, c"ggml_backend_rpc_add_server")? };
        let unreachable =
            |cause| Error::Backend(format!("cannot use the worker at {address}: {cause}"));
        let target = resolve(address).map_err(unreachable)?;
        let endpoint = target.to_string();
        // A worker serves one connection at a time, so it would not answer a second from here.
        let open = Self::all_open();
        if !open.iter().any(|backend| backend.worker() == Some(&endpoint)) {
            greet(target).map_err(unreachable)?;
        }
        let watchdog = Watchdog::new(&endpoint)?;
        let _call = watchdog.call();
        // SAFETY: the endpoint is well formed and has just answered. Its devices are never freed.
        unsafe {
            sys::ggml_set_abort_callback(Some(report_fatal_error));
            let worker = add_server(c_endpoint(target).as_ptr());
            if worker.is_null() {
                return Err(unreachable(io::Error::other("it has no devices")));
            }
            (0..sys::ggml_backend_reg_dev_count(worker))
                .map(|at| Self::open(sys::ggml_backend_reg_dev_get(worker, at), &CpuOptions::new()))
                .collect()
        }
    }

    /// Serves `devices` at `address` to one [client](Self::connect) at a time. Returns only if it
    /// fails. ggml prints its progress to standard output.
    ///
    /// **There is no authentication or encryption**: whoever reaches the address can run code in
    /// this process. Keep it on loopback or on a network that you trust entirely.
    pub fn serve(devices: &[Self], address: SocketAddrV4) -> Result<Infallible> {
        let failed = |cause| Error::Backend(format!("cannot listen on {address}: {cause}"));
        if devices.is_empty() || address.port() == 0 {
            let reason = "a worker needs at least one device, and a port other than 0";
            return Err(Error::InvalidArgument(reason.into()));
        }
        let start: sys::RpcStartServer = {
            let _registry = registry()?;
            // SAFETY: the registry is locked, and the type repeats the declaration in ggml-rpc.h.
            unsafe { exported(rpc_backend()?, c"ggml_backend_rpc_start_server")? }
        };
        // ggml would not say why it cannot listen.
        drop(TcpListener::bind(address).map_err(failed)?);
        let cpu_threads = |backend: &Self| Some(backend.lock().as_ref()?.workers.threads());
        let threads = devices.iter().find_map(cpu_threads).unwrap_or(1);
        let mut raw: Vec<_> = devices.iter().map(Self::device).collect();
        let endpoint = c_endpoint(address);
        // SAFETY: the endpoint is well formed, and the server opens the devices for itself.
        unsafe { start(endpoint.as_ptr(), std::ptr::null(), threads, raw.len(), raw.as_mut_ptr()) };
        Err(failed(io::Error::other("ggml's server has stopped")))
    }

    /// Whether this is the CPU of a worker.
    ///
    /// A worker names neither its devices nor their ops. But of ggml's backends, only the CPU has
    /// buffers that are aligned to 32 bytes and may be of any size.
    pub(crate) fn is_remote_cpu(&self) -> bool {
        if !self.is_remote() {
            return false;
        }
        let _busy = self.lock();
        // SAFETY: the backend is alive and locked.
        unsafe {
            sys::ggml_backend_get_alignment(self.raw()) == 32
                && sys::ggml_backend_get_max_size(self.raw()) == usize::MAX
        }
    }
}

/// # Safety
/// The registry is locked.
unsafe fn rpc_backend() -> Result<sys::ggml_backend_reg_t> {
    // SAFETY: the caller's promise.
    let backend = unsafe { sys::ggml_backend_reg_by_name(c"RPC".as_ptr()) };
    if backend.is_null() {
        return Err(Error::Unsupported(
            "ggml was built without its RPC backend: build again with GGML_RPC=ON in the \
             environment, after `cargo clean` if an earlier build is cached"
                .into(),
        ));
    }
    Ok(backend)
}

fn c_endpoint(address: SocketAddrV4) -> CString {
    CString::new(address.to_string()).expect("an address has no NUL")
}

fn resolve(address: &str) -> io::Result<SocketAddrV4> {
    let version_4 = |address| match address {
        SocketAddr::V4(address) => Some(address),
        SocketAddr::V6(_) => None,
    };
    let found = address.to_socket_addrs().map_err(|cause| match cause.kind() {
        ErrorKind::InvalidInput => io::Error::other("the address must be HOST:PORT"),
        _ => cause,
    });
    found?.find_map(version_4).ok_or_else(|| io::Error::other("ggml needs an IPv4 address"))
}

/// Exchanges the protocol's greeting, since ggml ends the process if its own attempt fails.
fn greet(address: SocketAddrV4) -> io::Result<()> {
    const HELLO: u8 = 14;
    const CAPABILITIES: usize = 24;
    const VERSION: usize = 4;
    let mut worker = TcpStream::connect_timeout(&address.into(), PATIENCE)?;
    worker.set_read_timeout(Some(PATIENCE))?;
    let request = [&[HELLO][..], &(CAPABILITIES as u64).to_ne_bytes(), &[0; CAPABILITIES]].concat();
    let mut answer = [0; size_of::<u64>() + VERSION + CAPABILITIES];
    let outcome = worker.write_all(&request).and_then(|()| worker.read_exact(&mut answer));
    let (length, version) = answer.split_at(size_of::<u64>());
    let is_greeting = length == ((VERSION + CAPABILITIES) as u64).to_ne_bytes();
    match outcome.map_err(|cause| cause.kind()) {
        Ok(()) if is_greeting && version[..2] == [sys::RPC_PROTOCOL, 0] => Ok(()),
        Ok(()) if is_greeting => Err(io::Error::other(format!(
            "it speaks version {}.{} of ggml's protocol, and this program {}.0",
            version[0],
            version[1],
            sys::RPC_PROTOCOL
        ))),
        Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
            Err(io::Error::other("it does not answer, and may be serving another client"))
        }
        _ => Err(io::Error::other("what listens there is not a worker for this version of ggml")),
    }
}

/// ggml calls this, on any thread, before it aborts.
unsafe extern "C" fn report_fatal_error(message: *const c_char) {
    // SAFETY: ggml passes a C string.
    let message = unsafe { text(message) };
    let signs = ["Remote RPC server crashed", "Failed to connect to", "RPC handshake failed"];
    if !signs.iter().any(|sign| message.contains(sign)) {
        let _ = writeln!(io::stderr(), "{message}");
        return;
    }
    let open = Backend::all_open();
    let mut workers: Vec<_> = open.iter().filter_map(Backend::worker).collect();
    workers.dedup();
    give_up(&format!("lost the connection to a worker ({})", workers.join(" or ")))
}

/// Ends the process for want of a worker.
pub(super) fn give_up(reason: &str) -> ! {
    unsafe extern "C" {
        /// Unlike `exit` it runs no destructors, which would wait for the lost worker.
        safe fn _exit(status: c_int) -> !;
    }
    let _ = writeln!(io::stderr(), "error: {reason}, and cannot go on without it");
    _exit(1)
}
