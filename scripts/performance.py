#!/usr/bin/env python3
"""Prints the tables of docs/performance.md: the release build and llama.cpp, run in turn.

llama.cpp is built on first use, from the sources that this project takes ggml from: for this
processor, and for each lesser instruction set. It gets the better of its runs with and without flash
attention. With --chart, the script instead draws docs/speed.svg from that page's first table.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import speed_chart

ROOT = Path(__file__).resolve().parent.parent
PHASES = ("prefill_tokens_per_s", "decode_tokens_per_s")
MODELS = (
    *(f"llama1b-{kind}" for kind in ("Q4_K_M", "Q4_0", "Q8_0")),
    *(f"smollm2-{kind}" for kind in ("Q8_0", "F16")),
    *(f"llama-{kind}" for kind in ("Q4_K", "Q3_K", "Q2_K", "IQ4_XS", "IQ3_S", "IQ2_XXS")),
    *("qwen3moe-Q4_K", "gptoss-MXFP4", "qwen35-Q4_K"),
)
# What llama.cpp is built with for each lesser set. Its default is AVX2.
RUSTFLAGS = {"avx2": "", "avx-vnni": "-C target-cpu=alderlake", "avx512": "-C target-cpu=skylake-avx512"}
PASSAGE = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, polished "
    "the great lens, and wrote the weather in a leather book. Ships passed far out at sea, and none "
    "of their crews ever learned his name. In winter the supply boat came only once a month, "
    "bringing flour, oil, candles and letters from his sister in the city. He read each letter "
    "twice and kept them all in a tin box under his bed."
)

Command = Sequence[object]


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    seconds: float
    peak_megabytes: float

    def rates(self) -> list[float]:
        return [float(json.loads(self.stdout)[phase]) for phase in PHASES]


def run(command: Command, kernels: str = "auto") -> Run:
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        environment = os.environ | {"GGML_TORCH_KERNELS": kernels}
        child = subprocess.Popen(words, stdout=stdout, stderr=stderr, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if status != 0:
            sys.exit(f"{' '.join(words)} failed:\n{stderr.read()}")
        return Run(stdout.read(), stderr.read(), seconds, usage.ru_maxrss * 1024 / 1e6)


def build_peer(name: str, flags: str) -> Path:
    target = ROOT / "target" / name
    command = ["cargo", "build", "--release", "--locked", "--target-dir", str(target)]
    environment = os.environ | {"RUSTFLAGS": flags}
    subprocess.run(command, check=True, cwd=ROOT / "benches/.llama-peer", env=environment)
    return target / "release/llama-peer"


def processor() -> str:
    return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]


def header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


@dataclass(frozen=True)
class Bench:
    binary: Path
    models: Path
    names: Sequence[str]
    threads: int
    rounds: int
    native_peer: Path | None
    lesser_sets: Sequence[str]
    lesser_peer: Path | None

    def native(self) -> Path:
        return self.native_peer or build_peer("llama-peer", "-C target-cpu=native")

    def file(self, model: str) -> Path:
        path = self.models / f"{model}.gguf"
        # Neither program should pay for the disk.
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
        return path

    def ours(self, model: str, prompt: int, count: int, depth: int) -> list[object]:
        sizes = ["-p", prompt, "-n", count, "-d", depth, "-t", self.threads, "-r", 2]
        return [self.binary, "bench", "-m", self.file(model), *sizes, "--json"]

    def theirs(self, peer: Path, model: str, prompt: int, count: int, depth: int) -> list[Run]:
        command = [peer, self.file(model), prompt, count, depth, self.threads]
        return [run([*command, flash]) for flash in (0, 1)]

    def row(self, name: str, measure: Callable[[], list[tuple[float, float]]], digits: int) -> None:
        """Prints the medians of each pair of figures, and of their ratio."""
        cells = [name]
        for pairs in zip(*(measure() for _ in range(self.rounds))):
            cells += [f"{statistics.median(side):,.{digits}f}" for side in zip(*pairs)]
            cells.append(f"{statistics.median(a / b for a, b in pairs):.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)

    def compare(self, cases: Sequence[tuple[str, int]], peer: Path, kernels: str) -> None:
        used = json.loads(run(self.ours(cases[0][0], 0, 0, 0), kernels).stdout)["kernels"]
        header(f"{processor()}, {used}", "Prefill", "llama.cpp", "Ratio", "Decode", "llama.cpp", "Ratio")
        for model, depth in cases:

            def measure() -> list[tuple[float, float]]:
                ours = run(self.ours(model, 512, 64, depth), kernels).rates()
                theirs = [each.rates() for each in self.theirs(peer, model, 512, 64, depth)]
                return list(zip(ours, map(max, zip(*theirs))))

            self.row(f"{model} at depth {depth:,}" if depth else model, measure, 1)

    def speed(self) -> None:
        self.compare([(model, 0) for model in self.names], self.native(), "auto")

    def depth(self) -> None:
        self.compare([("smollm2-Q8_0", 4096)], self.native(), "auto")

    def sets(self) -> None:
        for kernels in self.lesser_sets:
            peer = self.lesser_peer or build_peer(f"llama-peer-{kernels}", RUSTFLAGS[kernels])
            self.compare([(model, 0) for model in self.names], peer, kernels)

    def start(self) -> None:
        model, peer = MODELS[0], self.native()

        def seconds() -> list[tuple[float, float]]:
            theirs = min(each.seconds for each in self.theirs(peer, model, 1, 0, 32))
            return [(run(self.ours(model, 1, 0, 32)).seconds, theirs)]

        def memory() -> list[tuple[float, float]]:
            theirs = min(each.peak_megabytes for each in self.theirs(peer, model, 512, 1, 0))
            return [(run(self.ours(model, 512, 1, 0)).peak_megabytes, theirs)]

        header(model, "ggml-torch", "llama.cpp", "Ratio")
        self.row("Seconds from start to first token, 32-token prompt", seconds, 2)
        self.row("Peak resident MB, 512-token prompt", memory, 0)

    def batch(self) -> None:
        def measure() -> list[tuple[float, float]]:
            command = self.ours(MODELS[0], 0, 64, 0)
            return [(run([*command, "--parallel", 8]).rates()[1], run(command).rates()[1])]

        header("Tokens per second", "8 sequences", "1 sequence", "Ratio")
        self.row(MODELS[0], measure, 1)

    def speculate(self) -> None:
        prompt = f"Passage:\n{PASSAGE}\n\nAn exact copy of the passage:\nThe lighthouse"
        command = [self.binary, "generate", "-m", self.file("smollm2-Q8_0"), "-p", prompt]
        command += ["-n", "80", "-t", str(self.threads)]

        def measure() -> list[tuple[float, float]]:
            runs = [run([*command, "--speculate"]), run(command)]
            if runs[0].stdout != runs[1].stdout:
                print("speculation changed the text", file=sys.stderr)
            fast, plain = (float(re.findall(r"at ([\d.]+)/s", each.stderr)[-1]) for each in runs)
            return [(fast, plain)]

        header("Tokens per second, copying a passage", "`--speculate`", "Without", "Ratio")
        self.row("smollm2-Q8_0", measure, 1)


def main() -> None:
    tables = ["speed", "depth", "sets", "start", "batch", "speculate"]
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("models", type=Path, nargs="?", help=f"a folder with NAME.gguf for {', '.join(MODELS)}")
    task.add_argument("--chart", action="store_true", help="draw the chart, and measure nothing")
    parser.add_argument("--tables", nargs="+", choices=[*tables, "avx2"], default=tables)
    parser.add_argument("--only", nargs="+", default=MODELS, help="the rows of speed and sets")
    parser.add_argument("--sets", nargs="+", choices=RUSTFLAGS, default=["avx2"], help="those to force")
    parser.add_argument("--rounds", type=int, default=3, help="runs, of which the median counts")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/ggml-torch")
    parser.add_argument("--peer", type=Path, help="a build of benches/.llama-peer for this processor")
    parser.add_argument("--set-peer", "--avx2-peer", type=Path, help="a build of it for the one forced set")
    args = parser.parse_args()
    if args.chart:
        table = speed_chart.read_table((ROOT / "docs/performance.md").read_text())
        (ROOT / "docs/speed.svg").write_text(speed_chart.draw(*table))
        return
    tables = ["sets" if table == "avx2" else table for table in args.tables]
    peers = args.peer, args.sets, args.set_peer
    bench = Bench(args.binary, args.models, args.only, args.threads, args.rounds, *peers)
    try:
        for name in tables:
            getattr(bench, name)()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
