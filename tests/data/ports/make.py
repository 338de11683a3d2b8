"""Writes transformers' answers for the three ported models. It needs torch, transformers, pillow."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import Tensor
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    BertModel,
    T5ForConditionalGeneration,
    ViTForImageClassification,
)

HERE = Path(__file__).parent
SENTENCES = [
    "The lighthouse keeper wrote every passing ship into a green notebook.",
    "Naïve café, 東京 and 3.14!",
    "",
]
# The second is past the largest relative distance, and its answer past the exact ones.
PROMPTS = [
    "Translate to German: The house is small, but the garden is large.",
    "Summarize: " + "The river rose in the night, and the village moved its sheep up the hill. " * 9,
    "Write a story about a dog who learns to sail.",
]
# Whole rows of T5's logits would be 128 kB each.
LOGIT_STEP = 97


def bert() -> dict[str, Tensor]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    hidden = BertModel.from_pretrained(name)(**batch).last_hidden_state
    mask = batch.attention_mask
    pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return {
        "bert.ids": batch.input_ids,
        "bert.mask": mask,
        "bert.hidden": hidden,
        "bert.embeddings": F.normalize(pooled),
    }


def t5() -> tuple[dict[str, Tensor], list[str]]:
    name = "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = T5ForConditionalGeneration.from_pretrained(name)
    tensors, answers = {}, []
    for at, prompt in enumerate(PROMPTS):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        tokens = model.generate(ids, do_sample=False, max_new_tokens=32)
        logits = model(input_ids=ids, decoder_input_ids=tokens[:, :-1]).logits
        tensors |= {f"t5.{at}.prompt": ids, f"t5.{at}.tokens": tokens[:, :-1]}
        tensors[f"t5.{at}.logits"] = logits[..., ::LOGIT_STEP]
        answers.append(tokenizer.decode(tokens[0], skip_special_tokens=True))
    return tensors, answers


def draw_clock(size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "steelblue")
    draw, (x, y) = ImageDraw.Draw(image), (size[0] / 2, size[1] / 2)
    draw.circle((x, y), 100, "ivory", "saddlebrown", 8)
    for hour in range(1, 13):
        angle = torch.tensor(hour * torch.pi / 6)
        place = (x + 76 * float(angle.sin()), y - 76 * float(angle.cos()))
        draw.text(place, str(hour), "black", anchor="mm", font_size=20)
    draw.line([(x - 38, y - 26), (x, y), (x + 55, y - 36)], "black", 5)
    return image


def vit() -> dict[str, Tensor]:
    name = "google/vit-base-patch16-224"
    processor = AutoImageProcessor.from_pretrained(name)
    model = ViTForImageClassification.from_pretrained(name)
    tensors = {}
    # The first needs no resizing, so both sides get the same pixel values.
    for file, size in {"square.png": (224, 224), "wide.jpg": (320, 240)}.items():
        draw_clock(size).save(HERE / file)
        tensors[f"vit.{file}"] = model(**processor(Image.open(HERE / file), return_tensors="pt")).logits
    return tensors


with torch.no_grad():
    logits, answers = t5()
    tensors = bert() | logits | vit()
save_file({key: x.contiguous() for key, x in tensors.items()}, HERE / "expected.safetensors")
texts = {"sentences": SENTENCES, "prompts": PROMPTS, "answers": answers}
(HERE / "texts.json").write_text(json.dumps(texts, indent=1, ensure_ascii=False) + "\n")
