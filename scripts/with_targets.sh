#!/bin/sh
# Runs a command with a Rust that has the standard libraries of some targets.
#
# usage: with_targets.sh TARGET,... COMMAND [ARGUMENT ...]
#
# rustup adds them. Where it cannot, conda-forge's Rust goes into target/rust.
set -eu
targets=$(echo "$1" | tr , ' ')
shift
prefix=${CROSS_RUST:-$(cd "$(dirname "$0")/.." && pwd)/target/rust}
# The latest that conda-forge has for all three targets.
version=1.94.0

has_all() {
    for target in $targets; do
        [ -d "$(rustc --print target-libdir --target "$target")" ] || return 1
    done
}

# shellcheck disable=SC2046,SC2086 # each target is a word
if ! has_all && { [ -d "$prefix" ] || ! rustup target add $targets; }; then
    export PATH="$prefix/bin:$PATH"
    if ! has_all; then
        [ -d "$prefix" ] && verb=install || verb=create
        host=$(rustc --print host-tuple)
        micromamba $verb -qy -p "$prefix" -c conda-forge --no-deps rust=$version \
            $(printf "rust-std-%s=$version " $host $targets)
        # The shell remembers where it found the other rustc.
        hash -r
    fi
fi
exec "$@"
