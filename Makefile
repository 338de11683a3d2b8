MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer briefly.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ggml-torch

GGUF = $(CACHE)/$(notdir $(MODEL))-Q8_0.gguf
CLI = cargo run --release --quiet --package ggml-torch-cli --
export PROMPT

.PHONY: run test build setup

# Fetches MODEL, converts it once, and generates from the converted file.
run: build
	@mkdir -p "$(CACHE)"
	@test -f "$(GGUF)" || $(CLI) convert -m "$(MODEL)" --type q8_0 -o "$(GGUF)"
	@$(CLI) generate -m "$(GGUF)" --chat -p "$$PROMPT" -n 128

test: setup
	cargo test --release --workspace

build: setup
	cargo build --release

# Installs CMake and libclang, which ggml's build needs, if they are missing.
setup:
	@sh scripts/setup.sh
