MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer briefly.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ggml-torch

GGUF = $(CACHE)/$(notdir $(MODEL))-Q8_0.gguf
CLI = cargo run --release --quiet --package ggml-torch-cli --
export PROMPT

.PHONY: run test test-vulkan build setup fuzz

# Fetches MODEL, converts it once, and generates from the converted file.
run: build
	@mkdir -p "$(CACHE)"
	@test -f "$(GGUF)" || $(CLI) convert -m "$(MODEL)" --type q8_0 -o "$(GGUF)"
	@$(CLI) generate -m "$(GGUF)" --chat -p "$$PROMPT" -n 128

test: setup
	cargo test --release --workspace

# Runs the device tests on Vulkan, loaded as a plugin. docs/backends.md lists what it needs.
# The tolerances are those of F32, so products must not round to F16.
test-vulkan: setup
	plugin=$$(scripts/plugin/build.sh vulkan) && \
	export GGML_BACKEND_PATH="$$plugin" GGML_VK_VISIBLE_DEVICES=$${GGML_VK_VISIBLE_DEVICES:-0} && \
	GGML_VK_DISABLE_F16=1 GGML_TORCH_TEST_DEVICE=Vulkan0 cargo test --release --workspace --test core

build: setup
	cargo build --release

# Fuzzes the readers of checkpoints for ten minutes. Needs cargo-fuzz and a nightly compiler.
fuzz: setup
	@mkdir -p .fuzz/corpus
	cargo +nightly fuzz run --fuzz-dir .fuzz checkpoint .fuzz/corpus .fuzz/seeds -- \
		-max_len=8192 -max_total_time=600

# Installs CMake and libclang, which ggml's build needs, if they are missing.
setup:
	@sh scripts/setup.sh
