"""Writes transformers' answers for T5's beam searches and for Whisper.

It needs torch and transformers, and `espeak-ng` if `speech.wav` is to be made again.
"""

import json
import subprocess
import tempfile
import wave
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, T5ForConditionalGeneration, WhisperForConditionalGeneration

HERE = Path(__file__).parent
Json = dict[str, Any]
PROMPTS = [
    "translate English to German: The house is small, but the garden behind it is large and wild.",
    "summarize: The river rose in the night, and the village moved its sheep up the hill. By morning the bridge was"
    " gone, and the baker took the bread across by boat. No one was hurt, but the school stays shut until Monday.",
]
# Beams, the length penalty and early stopping.
SEARCHES = [(4, 1.0, False), (4, 2.0, True), (3, 0.0, False), (3, 2.0, "never")]
SPEECH = "The weather is cold this morning. Please close the window, and bring me a cup of coffee."
RATE = 16_000
# The long recording is the short one this many times, each followed by 1.5 seconds of silence.
REPEATS = 6
# Whole rows of logits, and all the features, would be too large to keep.
STEP = 97


def t5() -> list[Json]:
    name = "google-t5/t5-small"
    tokenizer, model = AutoTokenizer.from_pretrained(name), T5ForConditionalGeneration.from_pretrained(name)
    cases = []
    for prompt in PROMPTS:
        for beams, penalty, stopping in SEARCHES:
            done = model.generate(
                **tokenizer(prompt, return_tensors="pt"), num_beams=beams, num_return_sequences=beams,
                length_penalty=penalty, early_stopping=stopping, max_new_tokens=48, output_scores=True,
                return_dict_in_generate=True)
            texts = [tokenizer.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False) for row in done.sequences]
            scores = [round(score, 5) for score in done.sequences_scores.tolist()]
            cases.append(dict(prompt=prompt, penalty=penalty, stopping=str(stopping), texts=texts, scores=scores))
    return cases


def read_wav(path: Path) -> tuple[Tensor, int]:
    with wave.open(str(path)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
        return samples / 32768, file.getframerate()


def synthesise(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", f"{folder}/raw.wav", SPEECH], check=True)
        samples, rate = read_wav(Path(folder) / "raw.wav")
    count = len(samples) * RATE // rate
    samples = torch.fft.irfft(torch.fft.rfft(samples), count) * count / len(samples)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, count, "NONE", ""))
        file.writeframes((samples * 30_000).round().short().numpy().tobytes())


def whisper() -> tuple[dict[str, Tensor], Json]:
    name = "openai/whisper-tiny"
    processor, model = AutoProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    if not (HERE / "speech.wav").exists():
        synthesise(HERE / "speech.wav")
    short, _ = read_wav(HERE / "speech.wav")
    long = torch.cat([short, torch.zeros(RATE * 3 // 2)]).repeat(REPEATS)

    features = processor(short.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
    tokens = model.generate(features, return_dict_in_generate=True).sequences[:, :-1]
    logits = model(features, decoder_input_ids=tokens).logits
    whole = processor(
        long.numpy(), sampling_rate=RATE, return_tensors="pt", truncation=False, padding="longest",
        return_attention_mask=True)
    answers = dict(
        short=tokens, beams=model.generate(features, num_beams=3), german=model.generate(features, language="de", max_new_tokens=12),
        long=model.generate(**whole, return_timestamps=True))
    texts = {key: processor.decode(ids[0], skip_special_tokens=True) for key, ids in answers.items()}
    return dict(features=features[0, :, :700:7], tokens=tokens, logits=logits[0, :, ::STEP]), texts


with torch.no_grad():
    tensors, transcripts = whisper()
    searches = t5()
save_file({key: x.contiguous() for key, x in tensors.items()}, HERE / "whisper.safetensors")
for file, value in {"whisper.json": transcripts, "t5-beams.json": searches}.items():
    (HERE / file).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")
