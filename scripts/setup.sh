#!/bin/sh
# Installs what ggml's build needs and this machine lacks: CMake, and libclang for the bindings.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

# Looks where the build itself does.
has_libclang() {
    [ -e "${LIBCLANG_PATH:-}" ] && return 0
    for folder in /usr/lib /usr/lib64 /usr/lib/* /usr/lib/llvm*/lib /usr/lib*/llvm*/*/lib* \
        /usr/local/lib /usr/local/llvm*/lib "$(llvm-config --libdir 2>/dev/null)" \
        "$(xcode-select -p 2>/dev/null)/usr/lib" \
        "$(xcode-select -p 2>/dev/null)/Toolchains/XcodeDefault.xctoolchain/usr/lib"; do
        for file in "$folder"/libclang.so* "$folder"/libclang-[0-9]*.so* "$folder"/libclang.dylib; do
            [ -e "$file" ] && return 0
        done
    done
    return 1
}

run() {
    echo "setup: $*"
    "$@"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        run "$@"
    elif has sudo; then
        run sudo "$@"
    else
        echo "setup: there is no sudo. As root, run: $*" >&2
        exit 1
    fi
}

# The packages to install, given this system's name for libclang.
missing() {
    has cmake || echo cmake
    has_libclang || echo "$1"
}

[ -n "$(missing libclang)" ] || exit 0
# shellcheck disable=SC2046 # each package is a word
{
    echo "setup: building ggml needs what is missing here:" $(missing libclang)
    if has apt-get; then
        as_root apt-get update || echo "setup: going on with the package lists as they are" >&2
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y $(missing libclang-dev)
    elif has dnf; then
        as_root dnf install -y $(missing clang-devel)
    elif has yum; then
        as_root yum install -y $(missing clang-devel)
    elif has zypper; then
        as_root zypper --non-interactive install $(missing clang-devel)
    elif has pacman; then
        as_root pacman -S --needed --noconfirm $(missing clang)
    elif has apk; then
        as_root apk add $(missing clang-dev)
    elif has brew; then
        run brew install $(missing llvm)
    else
        echo "setup: no known package manager. Install them, then try again." >&2
        exit 1
    fi
}
