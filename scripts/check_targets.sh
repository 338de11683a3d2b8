#!/bin/sh
# Runs Clippy on the workspace for Arm Linux, macOS and Windows, or for the targets that are named.
#
# It needs their standard libraries (`rustup target add`) and an earlier release build, but no
# compiler for them: nothing is linked, so the C builds are skipped and the host's bindings stand in.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- aarch64-unknown-linux-gnu aarch64-apple-darwin x86_64-pc-windows-msvc
work=${CHECK_TARGET_DIR:-$PWD/target/other-targets}

# shellcheck disable=SC2012 # Cargo chose the names
bindings=$(ls -t "$PWD"/target/release/build/llama-cpp-sys-2-*/out/bindings.rs | head -n 1)
[ -n "$bindings" ] || { echo "build with --release first, for ggml's bindings" >&2 && exit 1; }
cmake=$(dirname "$(find "$(dirname "$bindings")"/lib* -type d -path '*/cmake/ggml')")

for target; do
    out=$work/bindings/$target
    mkdir -p "$out"
    # The checks of layouts are the host's. MSVC's enums are signed.
    sed '/^const _: () = {$/,/^};$/d' "$bindings" | case $target in
        *-msvc) sed -E 's/^(pub type [a-z_]+ = ::std::os::raw::c_)uint;/\1int;/' ;;
        *) cat ;;
    esac >"$out/new.rs"
    cmp -s "$out/new.rs" "$out/bindings.rs" || cp "$out/new.rs" "$out/bindings.rs"
    cat >"$out/config.toml" <<END
[target.$target]
llama = { rustc-env = { OUT_DIR = "$out" }, ggml_cmake_dir = "$cmake" }
onig = {}
ring_core_0_17_14_ = {}
END
    echo "== $target"
    CARGO_PROFILE_DEV_DEBUG=false \
        cargo clippy --config "$out/config.toml" --target-dir "$work" --target "$target" \
        --workspace --all-targets --keep-going -- -D warnings
done
