#!/bin/sh
# Cross-builds for Arm Linux and runs the tests in QEMU: with i8mm, with dotprod, and with neither.
#
# usage: test_arm.sh [PROCESSOR ...]
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- max neoverse-n1 cortex-a53
for tool in qemu-aarch64 aarch64-linux-gnu-g++; do
    command -v $tool >/dev/null || { echo "$tool is missing. Debian has qemu-user and g++-aarch64-linux-gnu" >&2 && exit 1; }
done
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64 GGML_TORCH_TEST_EMULATOR=qemu-aarch64
export QEMU_LD_PREFIX="${QEMU_LD_PREFIX:-/usr/aarch64-linux-gnu}"

cargo_for_arm() {
    verb=$1
    shift
    cargo "$verb" --release --workspace --target aarch64-unknown-linux-gnu "$@"
}

cargo_for_arm build --bins --examples --tests
for processor; do
    echo "== $processor"
    # Only the kernels differ between processors, so the others get the tests that compute.
    tests="--lib --test kernels --test ops --test checkpoint --test training"
    # Signing pointers properly would take most of the emulator's time.
    [ "$processor" != max ] || processor=max,pauth-impdef=on tests=--tests
    # A process's memory is the emulator's here, so it can be neither measured nor limited.
    # shellcheck disable=SC2086 # each option is a word
    QEMU_CPU=$processor cargo_for_arm test $tests --no-fail-fast -- --skip memory
done
