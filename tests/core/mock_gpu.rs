//! A worker that passes for a GPU, and notes each op that a real one would refuse or misread.
//!
//! It sits between the client and a CPU worker, which does the arithmetic.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use ggml_torch::Backend;
use llama_cpp_sys_2 as sys;

use crate::support::start_worker;

const GET_MAX_SIZE: u8 = 2;
const GRAPH_COMPUTE: u8 = 10;

/// What the protocol says of a tensor.
#[derive(Debug)]
struct Header {
    id: u64,
    dtype: u32,
    ne: [usize; 4],
    nb: [usize; 4],
    op: u32,
    sources: [u64; 4],
}

impl Header {
    const BYTES: usize = 296;

    fn parse(bytes: &[u8]) -> Self {
        let short = |at: usize| u32::from_ne_bytes(bytes[at..at + 4].try_into().unwrap());
        let long = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap());
        let four = |at: usize| [0, 4, 8, 12].map(|offset| short(at + offset) as usize);
        let sources = [124, 132, 140, 148].map(long);
        Self { id: long(0), dtype: short(8), ne: four(20), nb: four(36), op: short(52), sources }
    }

    /// What goes wrong with this node, by ggml's sources for Metal, CUDA and Vulkan.
    fn fault(&self, sources: [Option<&Self>; 4]) -> Option<&'static str> {
        let (faulty, what) = match (self.op as sys::ggml_op, sources) {
            (sys::GGML_OP_FLASH_ATTN_EXT, [Some(q), Some(k), Some(v), mask]) => {
                let unequal = [[96, 64], [192, 128], [320, 256], [576, 512]];
                let has_kernel = k.ne[0] == v.ne[0] || unequal.contains(&[k.ne[0], v.ne[0]]);
                let broadcasts = mask.is_some_and(|mask| mask.ne[3] != q.ne[3]);
                (k.dtype != v.dtype || !has_kernel || broadcasts, "flash attention")
            }
            (sys::GGML_OP_MUL_MAT, [Some(w), Some(x), ..]) => {
                (w.ne[3] != x.ne[3], "weights that a batch shares")
            }
            (sys::GGML_OP_MUL_MAT_ID, [_, _, Some(ids), _]) => {
                let has_kernel = [1, 2, 4, 5, 6, 8, 10, 16, 22].contains(&ids.ne[0]);
                (ids.ne[1] >= 32 && !has_kernel, "a number of experts")
            }
            (sys::GGML_OP_SOFT_MAX | sys::GGML_OP_NORM | sys::GGML_OP_RMS_NORM, _) => {
                (self.ne[2].max(self.ne[3]) > 65_535, "too large a grid")
            }
            (sys::GGML_OP_CONT | sys::GGML_OP_CPY, [Some(x), ..]) if x.dtype == self.dtype => {
                let (size, [columns, rows, _, outer]) = (self.nb[0], x.ne);
                let is_taken = x.nb[1] == size && outer == 1 && x.nb[2] == columns * rows * size;
                (is_taken && columns > 1 && x.nb[0] != rows * size, "a false transpose")
            }
            _ => return None,
        };
        faulty.then_some(what)
    }
}

#[derive(Default)]
struct Seen {
    ops: Vec<sys::ggml_op>,
    faults: Vec<String>,
}

impl Seen {
    fn note(&mut self, graph: &[u8]) {
        let nodes = u32::from_ne_bytes(graph[4..8].try_into().unwrap()) as usize;
        let (ids, rest) = graph[8..].split_at(8 * nodes);
        assert!(rest[4..].len().is_multiple_of(Header::BYTES), "the protocol has changed");
        let all = Vec::from_iter(rest[4..].chunks(Header::BYTES).map(Header::parse));
        let find = |id: u64| all.iter().find(|header| header.id == id);
        for &id in ids.as_chunks().0 {
            let node = find(u64::from_ne_bytes(id)).unwrap();
            let sources = node.sources.map(find);
            self.ops.push(node.op as sys::ggml_op);
            self.faults.extend(node.fault(sources).map(|what| format!("{what}: {sources:?}")));
        }
    }
}

pub struct MockGpu {
    pub device: Backend,
    seen: Arc<Mutex<Seen>>,
}

impl MockGpu {
    pub fn start() -> Self {
        let (worker, seen) = (start_worker(), Arc::<Mutex<Seen>>::default());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (address, notes) = (listener.local_addr().unwrap(), seen.clone());
        std::thread::spawn(move || {
            for client in listener.incoming() {
                let worker = TcpStream::connect(worker).unwrap();
                // It ends when the client leaves.
                let _ = relay(&client.unwrap(), &worker, &notes);
                let _ = worker.shutdown(std::net::Shutdown::Both);
            }
        });
        Self { device: Backend::connect(&address.to_string()).unwrap().remove(0), seen }
    }

    /// Checks that `op` has run here since the last call, and that nothing would have gone wrong.
    #[track_caller]
    pub fn assert_ran(&self, op: sys::ggml_op) {
        let Seen { ops, faults } = std::mem::take(&mut *self.seen.lock().unwrap());
        assert!(faults.is_empty(), "{faults:#?}");
        assert!(ops.contains(&op), "op {op} is not among {ops:?}");
    }
}

fn relay(mut client: &TcpStream, mut worker: &TcpStream, seen: &Mutex<Seen>) -> io::Result<()> {
    client.set_nodelay(true)?;
    worker.set_nodelay(true)?;
    let (mut answers, mut back) = (worker.try_clone()?, client.try_clone()?);
    std::thread::spawn(move || io::copy(&mut answers, &mut back));
    loop {
        let mut head = [0; 9];
        client.read_exact(&mut head)?;
        let mut body = vec![0; u64::from_ne_bytes(head[1..].try_into().unwrap()) as usize];
        client.read_exact(&mut body)?;
        if head[0] == GET_MAX_SIZE {
            // Only a CPU has buffers of any size.
            client.write_all(&[8_u64, 1 << 32].map(u64::to_ne_bytes).concat())?;
            continue;
        } else if head[0] == GRAPH_COMPUTE {
            seen.lock().unwrap().note(&body);
        }
        worker.write_all(&[&head[..], &body].concat())?;
    }
}
