# Builds ggml's backends as plugins, from the source folder GGML_SOURCE.
cmake_minimum_required(VERSION 3.19)
project(plugin C CXX)
add_subdirectory(${GGML_SOURCE} ggml)
