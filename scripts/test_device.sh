#!/bin/sh
# Builds a ggml backend as a plugin, runs the device tests on it, and times MODEL there.
#
# usage: test_device.sh cuda|hip|vulkan [MODEL.gguf]
#
# For a machine without Rust, run `test_device.sh pack` elsewhere, and bring target/device along.
set -eu
cd "$(dirname "$0")/.."
kit=$PWD/target/device

pack() {
    mkdir -p "$kit"
    # That path is for the plugin. It would have Cargo build the C dependencies again.
    env -u CPLUS_INCLUDE_PATH cargo test --release --workspace --no-run --test core --test cli --message-format=json-render-diagnostics >"$kit/built"
    cp "$(grep -o '"executable":"[^"]*/core-[^"]*' "$kit/built" | cut -d '"' -f 4)" "$kit/core"
    cp target/release/ggml-torch "$kit"
    [ -d "$kit/ggml" ] || cp -R "$(scripts/plugin/build.sh --source)" "$kit/ggml"
}

case ${1:-} in
    pack) pack && exit ;;
    cuda) device=CUDA0 ;;
    hip) device=ROCm0 ;;
    vulkan) device=Vulkan0 ;;
    *) sed -n 's/^# usage/usage/p' "$0" >&2 && exit 1 ;;
esac
if command -v cargo >/dev/null; then pack; fi

GGML_BACKEND_PATH=$(GGML_SOURCE=$kit/ggml scripts/plugin/build.sh "$1")
# ggml skips a software device unless it is named.
export GGML_BACKEND_PATH GGML_VK_VISIBLE_DEVICES="${GGML_VK_VISIBLE_DEVICES:-0}"
"$kit/ggml-torch" devices
# The tolerances are those of F32, so products must not round to 16 bits.
GGML_VK_DISABLE_F16=1 NVIDIA_TF32_OVERRIDE=0 GGML_TORCH_TEST_DEVICE=$device "$kit/core"
for devices in "$device" none; do
    "$kit/ggml-torch" bench -m "${2:-tests/data/generation/model.gguf}" --device "$devices" -p 64 -n 32
done
