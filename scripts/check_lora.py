"""Fine-tunes a model with the `finetune` example, and asks llama.cpp for the answers that it learnt.

usage: check_lora.py MODEL.gguf LLAMA_COMPLETION
needs: cargo build --release --example finetune; a Unix
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAX_SECONDS, MAX_MEGABYTES = 300, 2000


def ask(program: str, model: str, adapter: Path, question: str) -> str:
    flags = ["--jinja", "--single-turn", "--no-display-prompt", "--temp", "0", "-n", "40", "-c", "256"]
    command = [program, "-m", model, "--lora", str(adapter), *flags, "-p", question]
    reply = subprocess.run(command, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return reply.stdout.strip().removesuffix("[end of text]").strip()


def main(model: str, program: str) -> int:
    pairs: dict[str, str] = json.loads((ROOT / "examples/finetune/pairs.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        subprocess.run([ROOT / "target/release/examples/finetune", model, folder], check=True)
        seconds = time.monotonic() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        megabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
        replies = {question: ask(program, model, Path(folder, "adapter.gguf"), question) for question in pairs}
    for question, reply in replies.items():
        print(f"llama.cpp: {question!r} -> {reply!r}")
    right = sum(replies[question] == answer for question, answer in pairs.items())
    print(f"{seconds:.0f} s, {megabytes:.0f} MB, {right} of {len(pairs)} answers from llama.cpp")
    return int(right < len(pairs) or seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1], sys.argv[2]))
