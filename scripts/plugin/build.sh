#!/bin/sh
# Builds one ggml backend as a plugin, from the ggml that this project links, and prints its path.
# usage: build.sh NAME [CMAKE_FLAG ...]     NAME is vulkan, cuda, hip, sycl, ...
set -eu
name=$1
shift
cd "$(dirname "$0")/../.."
manifest=$(cargo metadata --format-version 1 | grep -o '"manifest_path":"[^"]*llama-cpp-sys-2[^"]*' | cut -d '"' -f 4)
folder=$PWD/target/plugins/$name
cmake -S scripts/plugin -B "$folder" -DGGML_SOURCE="$(dirname "$manifest")/llama.cpp/ggml" \
    -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_CPU=OFF \
    -D"GGML_$(echo "$name" | tr '[:lower:]' '[:upper:]')=ON" "$@" >&2
cmake --build "$folder" --target "ggml-$name" --parallel "$(getconf _NPROCESSORS_ONLN)" >&2
find "$folder" -name "libggml-$name.so"
