#!/bin/sh
# Builds one ggml backend as a plugin, from the ggml that this project links, and prints its path.
# usage: build.sh NAME [CMAKE_FLAG ...]     NAME is vulkan, cuda, hip, sycl, ...
#        build.sh --source                  prints the folder of that ggml, which GGML_SOURCE replaces
set -eu
name=$1
shift
cd "$(dirname "$0")/../.."
if [ -z "${GGML_SOURCE:-}" ]; then
    manifest=$(cargo metadata --format-version 1 | grep -o '"manifest_path":"[^"]*llama-cpp-sys-2[^"]*' | cut -d '"' -f 4)
    GGML_SOURCE=$(dirname "$manifest")/llama.cpp/ggml
fi
[ "$name" != --source ] || { echo "$GGML_SOURCE" && exit; }
folder=$PWD/target/plugins/$name
cmake -S scripts/plugin -B "$folder" -DGGML_SOURCE="$GGML_SOURCE" \
    -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_CPU=OFF \
    -D"GGML_$(echo "$name" | tr '[:lower:]' '[:upper:]')=ON" "$@" >&2
cmake --build "$folder" --target "ggml-$name" --parallel "$(getconf _NPROCESSORS_ONLN)" >&2
find "$folder" -name "libggml-$name.so"
