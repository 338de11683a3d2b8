use std::time::Duration;

use ggml_torch::device::{Numa, Priority};
use ggml_torch::{Backend, CpuOptions};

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
