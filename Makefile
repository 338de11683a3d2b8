MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer briefly.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ggml-torch

GGUF = $(CACHE)/$(notdir $(MODEL))-Q8_0.gguf
CLI = cargo run --release --quiet --package ggml-torch-cli --
ARM = aarch64-unknown-linux-gnu
RELEASE = af10bc3
export PROMPT

.PHONY: run test test-vulkan test-arm check-targets check-semver loom build setup fuzz

# Fetches MODEL, converts it once, and generates from the converted file.
run: build
	@mkdir -p "$(CACHE)"
	@test -f "$(GGUF)" || $(CLI) convert -m "$(MODEL)" --type q8_0 -o "$(GGUF)"
	@$(CLI) generate -m "$(GGUF)" --chat -p "$$PROMPT" -n 128

test: setup
	cargo test --release --workspace

# Runs the device tests on Vulkan, loaded as a plugin. docs/backends.md lists what it needs.
test-vulkan: setup
	scripts/test_device.sh vulkan

# Cross-builds for Arm Linux, and runs the tests in an emulator.
test-arm: setup
	scripts/with_targets.sh $(ARM) scripts/test_arm.sh

# Type-checks for Arm Linux, macOS and Windows.
check-targets: build
	scripts/with_targets.sh $(ARM),aarch64-apple-darwin,x86_64-pc-windows-msvc scripts/check_targets.sh

# Checks that the library's API still holds all of the last release's. Needs cargo-semver-checks.
check-semver: setup
	cargo semver-checks --package ggml-torch --only-explicit-features --features ndarray \
		--baseline-rev $(RELEASE) --release-type minor

# Checks the thread pool's memory orderings.
loom:
	cargo run --release --manifest-path .loom/Cargo.toml --target-dir target/loom

build: setup
	cargo build --release

# Fuzzes the readers of exported programs and of checkpoints. Needs cargo-fuzz and a nightly compiler.
fuzz: setup
	cargo test --release --workspace --test modules many_changed_programs -- --ignored
	@mkdir -p .fuzz/corpus
	cargo +nightly fuzz run --fuzz-dir .fuzz checkpoint .fuzz/corpus .fuzz/seeds -- \
		-max_len=8192 -max_total_time=600

# Installs CMake and libclang, which ggml's build needs, if they are missing.
setup:
	@sh scripts/setup.sh
