//! Has the thread pool take loom's atomics and threads.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(loom)\ncargo::rustc-cfg=loom");
}
