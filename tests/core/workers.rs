use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use ggml_torch::device::DeviceKind;
use ggml_torch::{Backend, Tensor};

use crate::support::{context, free_address, in_own_process, start_worker, values, worker};

fn refusal(address: impl ToString) -> String {
    Backend::connect(&address.to_string()).unwrap_err().to_string()
}

#[test]
fn a_wrong_address_is_an_ordinary_error() {
    let absent = free_address();
    assert!(refusal(absent).contains(&format!("cannot use the worker at {absent}")));
    for malformed in ["", "127.0.0.1", "127.0.0.1:port", "127.0.0.1:70000"] {
        assert!(refusal(malformed).contains("HOST:PORT"), "{malformed}");
    }
    assert!(refusal("[::1]:1").contains("IPv4"));
}

#[test]
fn a_server_that_is_not_a_free_worker_is_an_ordinary_error() {
    let answering = |answer: Vec<u8>| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = std::thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            client.write_all(&answer).unwrap();
            client
        });
        let message = refusal(address);
        server.join().unwrap();
        message
    };
    assert!(
        answering(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n".into())
            .contains("not a worker")
    );
    let old = [&28u64.to_ne_bytes()[..], &[3, 6, 0, 0], &[0; 24]].concat();
    assert!(answering(old).contains("version 3.6"));
    assert!(answering(Vec::new()).contains("another client"));
}

/// The address of a relay to `worker` that passes nothing on once `stalled` is set.
fn relay(worker: SocketAddrV4, stalled: &'static AtomicBool) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let pass_on = move |mut from: TcpStream, mut to: TcpStream| {
        let mut bytes = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut bytes) {
            if !stalled.load(SeqCst) {
                to.write_all(&bytes[..count]).unwrap();
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    };
    std::thread::spawn(move || {
        for client in listener.incoming().map(Result::unwrap) {
            let server = TcpStream::connect(worker).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || pass_on(from, to));
            }
        }
    });
    address
}

#[test]
fn a_stalled_worker_ends_the_process_with_a_message_and_an_idle_one_does_not() {
    let test = "workers::a_stalled_worker_ends_the_process_with_a_message_and_an_idle_one_does_not";
    let Some(mut command) = in_own_process(test) else {
        static STALLED: AtomicBool = AtomicBool::new(false);
        let address = relay(start_worker(), &STALLED);
        let device = Backend::connect(&address.to_string()).unwrap().remove(0);
        let x = context(&[&device]).ones(2).to_device(&device);
        x.eval().unwrap();
        std::thread::sleep(Duration::from_millis(2600));
        eprintln!("after a rest: {:?}", values(&(&x + &x)));
        STALLED.store(true, SeqCst);
        std::thread::spawn(move || values(&(&x * &x)));
        return std::thread::sleep(Duration::from_secs(60));
    };
    let output = command.env("GGML_TORCH_WORKER_TIMEOUT", "2").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains("after a rest: [2.0, 2.0]"), "{message}");
    assert!(message.contains("has not answered for 2 seconds"), "{message}");
}

#[test]
fn a_worker_is_connected_twice_and_again_after_leaving() {
    let address = start_worker();
    for _ in 0..2 {
        let first = Backend::connect(&address.to_string()).unwrap();
        assert_eq!(first, Backend::connect(&format!("localhost:{}", address.port())).unwrap());
        let info = first[0].info();
        assert_eq!((info.kind, info.description), (DeviceKind::Remote, address.to_string()));
        let x = context(&[&first[0]]).ones(2).to_device(&first[0]);
        assert_eq!(values(&(&x + &x)), [2.0; 2]);
    }
    let taken = Backend::serve(&[Backend::cpu(1).unwrap()], address).unwrap_err();
    assert!(taken.to_string().contains("cannot listen"), "{taken}");
}

#[test]
fn a_graph_repeats_after_the_worker_has_freed_memory() {
    let device = worker();
    let [ctx, other] = [(); 2].map(|()| context(&[&device]));
    let resident = |x: Tensor| Some(x.to_device(&device)).inspect(|x| x.eval().unwrap()).unwrap();
    let mut spare: Vec<_> = (0..3).map(|_| resident(other.ones(4))).collect();
    let x = resident(ctx.full(2, 3.0));
    let mut other = Some(other);
    for round in 0..8 {
        assert_eq!(values(&(&x * &x)), [9.0; 2]);
        match round {
            1..=3 => drop(spare.pop()),
            5 => drop(other.take()),
            _ => {}
        }
    }
}

#[test]
fn threads_with_a_context_each_share_a_worker() {
    let device = worker();
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let device = &device;
            scope.spawn(move || {
                let ctx = context(&[device]);
                let mut x = ctx.full(2, thread as f32).to_device(device);
                for round in 1..30 {
                    x += 1.0;
                    x.eval().unwrap();
                    assert_eq!(values(&(&x + &x)), [2.0 * (thread + round) as f32; 2]);
                }
            });
        }
    });
}
