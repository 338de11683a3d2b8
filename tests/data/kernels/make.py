#!/usr/bin/env python3
"""Writes blocks.safetensors: random blocks of each quantized type, as the `gguf` package decodes them.

usage: make.py
needs: gguf, numpy, safetensors
"""

from pathlib import Path

import gguf
import numpy
from safetensors.numpy import save_file

WEIGHTS = 1536


def main() -> None:
    random, tensors = numpy.random.default_rng(0), {}
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        if block == 1 or kind not in gguf.quants._type_traits:
            continue
        raw = random.integers(0, 256, (1 << 16, size), dtype=numpy.uint8)
        with numpy.errstate(all="ignore"):
            values = gguf.dequantize(raw, kind)
            magnitudes = numpy.abs(values).max(axis=1)
        (ordinary,) = numpy.nonzero((magnitudes > 0.25) & (magnitudes < 16))
        chosen = ordinary[: WEIGHTS // block]
        assert len(chosen) * block == WEIGHTS, kind.name
        tensors[kind.name.lower()] = raw[chosen]
        tensors[f"{kind.name.lower()}.values"] = values[chosen]
    save_file(tensors, Path(__file__).with_name("blocks.safetensors"))
    print(*(name for name in tensors if "." not in name))


if __name__ == "__main__":
    main()
