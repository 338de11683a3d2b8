use ggml_torch::device::DeviceKind;
use ggml_torch::{Backend, BackendScheduler};

use crate::support::second_device;

#[test]
fn the_cpu_is_listed_and_found_in_each_way() {
    let devices = Backend::devices().unwrap();
    let listed = devices.iter().find(|device| device.kind == DeviceKind::Cpu).unwrap();
    assert!(listed.total_memory > 1 << 28 && listed.free_memory <= listed.total_memory);
    let cpu = Backend::cpu(1).unwrap();
    assert_eq!(cpu.info().name, listed.name);
    assert_eq!(Backend::by_name("cpu").unwrap(), cpu);
    assert_eq!(Backend::by_type(DeviceKind::Cpu).unwrap(), cpu);
    assert_eq!(Backend::best().unwrap().kind().is_gpu(), devices[0].kind.is_gpu());
}

#[test]
fn a_missing_device_says_how_to_get_it() {
    for missing in [Backend::gpu(99), Backend::by_name("CUDA99")] {
        let message = missing.unwrap_err().to_string();
        assert!(message.contains("99") && message.contains("Cargo feature cuda"), "{message}");
    }
}

#[test]
fn a_bad_plugin_is_an_error_with_its_path() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("libggml-cuda.so");
    assert!(Backend::load_plugin(&path).unwrap_err().to_string().contains("libggml-cuda.so"));
    std::fs::write(&path, "not a library").unwrap();
    let message = Backend::load_plugin(&path).unwrap_err().to_string();
    assert!(message.contains("cannot load the plugin") && message.contains("failed"), "{message}");
    let before = Backend::devices().unwrap().len();
    Backend::load_plugins(folder.path()).unwrap();
    assert_eq!(Backend::devices().unwrap().len(), before);
    assert!(Backend::load_plugins(folder.path().join("absent")).is_err());
}

#[test]
fn the_cpu_goes_last_and_no_device_twice() {
    let (cpu, other) = (Backend::cpu(1).unwrap(), second_device());
    let scheduler = BackendScheduler::new([cpu.clone(), other.clone()]).unwrap();
    assert_eq!(scheduler.backends(), [other.clone(), cpu.clone()]);
    assert_eq!(BackendScheduler::new([other.clone()]).unwrap().backends(), [other.clone(), cpu]);
    assert!(BackendScheduler::new([other.clone(), other]).is_err());
}
