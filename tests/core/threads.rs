use std::cell::RefCell;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use ggml_torch::device::Numa;
#[cfg(target_os = "linux")]
use ggml_torch::device::Priority;
use ggml_torch::{Backend, CpuOptions, Tensor};

use crate::support::context;

fn compute_on(cpu: &Backend) {
    let x = context(&[cpu]).ones((256, 256)).contiguous();
    assert_eq!(x.matmul(&x).mean(..).item::<f32>().unwrap(), 256.0);
}

#[cfg(target_os = "linux")]
#[test]
fn the_evaluating_thread_takes_on_the_affinity_and_the_priority() {
    let allowed = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        line.unwrap().trim().to_owned()
    };
    let run = move || {
        let core: usize = allowed().rsplit([',', '-']).next().unwrap().parse().unwrap();
        let options = CpuOptions::new().threads(2).affinity([core]).priority(Priority::Low);
        compute_on(&Backend::cpu(options).unwrap());
        assert_eq!(allowed(), core.to_string());
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        const SCHED_BATCH: &str = "3";
        assert_eq!(stat.rsplit(") ").next().unwrap().split(' ').nth(38), Some(SCHED_BATCH));
    };
    std::thread::spawn(run).join().unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn a_pause_puts_the_polling_threads_to_sleep() {
    use std::time::Instant;

    use ggml_torch::Kernels;

    if !crate::support::alone("threads::a_pause_puts_the_polling_threads_to_sleep") {
        return;
    }
    let is_running = |task: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(task.path().join("stat")).unwrap_or_default();
        stat.rsplit(") ").next().unwrap().starts_with('R')
    };
    let running_threads_become = |count: usize| {
        let (started, tasks) = (Instant::now(), || std::fs::read_dir("/proc/self/task").unwrap());
        while tasks().map(|task| is_running(task.unwrap())).filter(|&is| is).count() != count {
            assert!(started.elapsed().as_secs() < 30, "there were never {count} threads running");
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    for kernels in [Kernels::Auto, Kernels::Ggml] {
        let options = CpuOptions::new().threads(2).kernels(kernels).poll(Duration::from_secs(3600));
        let cpu = Backend::cpu(options).unwrap();
        compute_on(&cpu);
        running_threads_become(2);
        cpu.pause();
        running_threads_become(1);
    }
}

#[test]
fn evaluating_works_while_a_threads_locals_are_destroyed() {
    struct Last(Tensor, Sender<f32>);
    impl Drop for Last {
        fn drop(&mut self) {
            let sums = (0..20).map(|_| self.0.matmul(&self.0).exp().log().mean(..).item::<f32>());
            self.1.send(sums.map(Result::unwrap).sum()).unwrap();
        }
    }
    thread_local!(static LAST: RefCell<Option<Last>> = const { RefCell::new(None) });
    let (sender, receiver) = channel();
    let work = move || {
        // Made first, so that it goes after the library's own locals.
        LAST.set(None);
        let x = context(&[&Backend::cpu(3).unwrap()]).full((256, 256), 0.0625).contiguous();
        x.matmul(&x).eval().unwrap();
        LAST.set(Some(Last(x, sender)));
    };
    std::thread::spawn(work).join().unwrap();
    assert!((receiver.recv().unwrap() - 20.0).abs() < 1e-3);
}

#[test]
fn work_goes_on_after_a_pause_with_or_without_a_resume() {
    for poll in [Duration::ZERO, Duration::from_millis(50)] {
        let cpu = Backend::cpu(CpuOptions::new().threads(2).poll(poll)).unwrap();
        cpu.pause();
        compute_on(&cpu);
        cpu.pause();
        cpu.resume();
        compute_on(&cpu);
    }
}

#[test]
fn settings_that_cannot_hold_are_errors() {
    assert!(Backend::cpu(513).is_err());
    assert!(Backend::cpu(CpuOptions::new().affinity(0..)).is_err());
    compute_on(&Backend::cpu(CpuOptions::new().threads(2).numa(Numa::Numactl)).unwrap());
    assert!(Backend::cpu(CpuOptions::new().numa(Numa::Isolate)).is_err());
}
