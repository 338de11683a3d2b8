#!/usr/bin/env python3
"""Exports small random models of many architectures, and records what PyTorch computes for them.

Each folder holds model.pt2 and two cases: N.in.safetensors, by argument name, and N.out.safetensors,
under "0", "1", ... The second case has other sizes than the export saw.

usage: export_models.py FOLDER [NAME ...]
needs: torch, transformers
"""
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

Inputs = dict[str, Tensor]
Source = Callable[[int, int], Inputs]

SMALL: dict[str, Any] = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TEXT = SMALL | dict(vocab_size=99, pad_token_id=1, bos_token_id=0, eos_token_id=2)
DECODER = TEXT | dict(num_key_value_heads=2, use_cache=False)
SEQ2SEQ: dict[str, Any] = dict(
    vocab_size=99, d_model=32, encoder_layers=2, decoder_layers=2, encoder_attention_heads=4, decoder_attention_heads=4,
    encoder_ffn_dim=48, decoder_ffn_dim=48, pad_token_id=1, bos_token_id=0, eos_token_id=2, decoder_start_token_id=0,
    use_cache=False)
T5: dict[str, Any] = dict(vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, use_cache=False)
PATCHES = SMALL | dict(image_size=32, patch_size=8)
WAVES = SMALL | dict(conv_dim=(16, 16), conv_stride=(4, 3), conv_kernel=(8, 3), num_conv_pos_embeddings=16,
                     num_conv_pos_embedding_groups=2)
STAGES: dict[str, Any] = dict(hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 1, 1])
GPT: dict[str, Any] = dict(vocab_size=99, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=2, use_cache=False)
EXPERTS = DECODER | dict(num_experts_per_tok=2, moe_intermediate_size=16)


def prompt(batch: int, length: int) -> Inputs:
    return dict(input_ids=torch.randint(3, 99, (batch, length)))


def text(batch: int, length: int) -> Inputs:
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -3:] = 0
    return prompt(batch, length) | dict(attention_mask=mask)


def reply(batch: int, length: int) -> Inputs:
    return dict(decoder_input_ids=torch.randint(3, 99, (batch, length - 2)))


def noise(name: str, *sizes: int) -> Source:
    """A size below zero is that many times the length."""
    return lambda batch, length: {name: torch.randn(batch, *(size if size > 0 else -size * length for size in sizes))}


def image(size: int) -> Source:
    return noise("pixel_values", 3, size, size)


def hub(model_type: str, settings: dict[str, Any], head: str = "") -> Callable[[], nn.Module]:
    auto = getattr(transformers, "AutoModel" + head)
    return lambda: auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.norm, self.head = nn.GRU(16, 12, num_layers=2, batch_first=True), nn.BatchNorm1d(12), nn.Linear(12, 5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        states, last = self.rnn(x)
        return self.head(states), self.norm(last[-1])


class Cells(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.gru, self.mix = nn.LSTMCell(16, 8), nn.GRUCell(16, 8), nn.Bilinear(8, 8, 6)

    def forward(self, x: Tensor) -> Tensor:
        pair, state = None, None
        for step in x.unbind(1):
            pair, state = self.lstm(step, pair), self.gru(step, state)
        return torch.hstack([nn.functional.celu(self.mix(pair[0], state)), nn.functional.softsign(pair[1])])


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.transformer = nn.Transformer(16, 4, 1, 2, 24, batch_first=True, norm_first=True, activation="gelu")

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(y.size(1))
        return self.transformer(x, y, tgt_mask=mask, tgt_is_causal=True)


def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.AvgPool2d(2),
        nn.Conv2d(8, 8, 3, groups=4, padding=1, padding_mode="reflect"), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d(2),
        nn.Flatten(), nn.Dropout(), nn.Linear(32, 5), nn.Softmax(-1))


def vocoder() -> nn.Module:
    normed = nn.utils.parametrizations.weight_norm
    return nn.Sequential(
        normed(nn.Conv1d(4, 8, 5, padding=4, dilation=2)), nn.ELU(), nn.MaxPool1d(2), nn.ConvTranspose1d(8, 4, 4, 2, 1),
        nn.Upsample(scale_factor=2), nn.ReflectionPad1d(2), nn.Conv1d(4, 1, 5), nn.Tanh())


ENCODERS = {
    "albert": dict(embedding_size=16), "big_bird": dict(attention_type="original_full"), "camembert": {},
    "convbert": dict(embedding_size=32), "data2vec-text": {}, "deberta": dict(relative_attention=True, pos_att_type=["c2p"]),
    "electra": dict(embedding_size=16), "ernie": {}, "esm": dict(position_embedding_type="rotary", mask_token_id=4),
    "layoutlm": {}, "megatron-bert": {},
    "mobilebert": dict(embedding_size=16, intra_bottleneck_size=16, true_hidden_size=16), "nystromformer": {}, "rembert": {},
    "roberta": {}, "roformer": {}, "squeezebert": dict(embedding_size=32), "xlm-roberta": {},
    "canine": dict(num_hash_buckets=64), "ibert": {}, "luke": dict(entity_vocab_size=9, entity_emb_size=8),
    "xlm": dict(emb_dim=32),
}
DECODERS = {
    "biogpt": TEXT | dict(use_cache=False), "codegen": GPT | dict(rotary_dim=4), "cohere": DECODER,
    "falcon": TEXT | dict(use_cache=False), "gemma": DECODER | dict(head_dim=8),
    "gemma2": DECODER | dict(head_dim=8, sliding_window=4), "gemma3_text": DECODER | dict(head_dim=8, sliding_window=4),
    "glm": DECODER | dict(head_dim=8), "gpt2": GPT, "gpt_bigcode": GPT, "gptj": GPT | dict(rotary_dim=4),
    "gpt_neo": dict(vocab_size=99, hidden_size=32, num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]],
                    window_size=4, max_position_embeddings=32, use_cache=False),
    "granite": DECODER, "lfm2": DECODER | dict(full_attn_idxs=[1]), "mistral": DECODER | dict(sliding_window=4),
    "mixtral": EXPERTS | dict(num_local_experts=4),
    "mpt": dict(vocab_size=99, d_model=32, n_heads=4, n_layers=2, use_cache=False), "olmo2": DECODER,
    "opt": TEXT | dict(ffn_dim=48, word_embed_proj_dim=32, use_cache=False), "phi": DECODER, "phi3": DECODER,
    "qwen2": DECODER, "qwen3": DECODER | dict(head_dim=8), "qwen3_moe": EXPERTS | dict(num_experts=4), "stablelm": DECODER,
    "starcoder2": DECODER, "xglm": dict(vocab_size=99, d_model=32, ffn_dim=48, num_layers=2, attention_heads=4, use_cache=False),
    "ctrl": GPT | dict(dff=48), "deepseek_v3": EXPERTS | dict(
        num_key_value_heads=4, n_routed_experts=4, n_group=2, topk_group=1, first_k_dense_replace=1, kv_lora_rank=8,
        q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8),
    "gpt_oss": DECODER | dict(head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=4),
    "mamba": TEXT | dict(state_size=4, use_cache=False), "openai-gpt": GPT, "persimmon": TEXT | dict(use_cache=False),
    "rwkv": TEXT | dict(attention_hidden_size=32, use_cache=False),
}
TRANSLATORS = {"blenderbot": SEQ2SEQ, "m2m_100": SEQ2SEQ, "marian": SEQ2SEQ, "mbart": SEQ2SEQ, "mt5": T5, "pegasus": SEQ2SEQ,
               "longt5": T5 | dict(local_radius=3), "umt5": T5}
VISION = {
    "beit": PATCHES | dict(use_relative_position_bias=True), "bit": STAGES | dict(
        hidden_sizes=[32, 32, 64, 64], embedding_size=8, num_groups=2),
    "convnextv2": STAGES, "cvt": dict(embed_dim=[8, 16, 24], num_heads=[1, 2, 2], depth=[2, 2, 3]), "deit": PATCHES,
    "dinov2_with_registers": PATCHES, "dpt": PATCHES, "efficientnet": dict(
        width_coefficient=0.1, depth_coefficient=0.3, hidden_dim=128),
    "focalnet": dict(embed_dim=8, depths=[1, 1], hidden_sizes=[8, 16], focal_levels=[2, 2], focal_windows=[3, 3]),
    "levit": dict(image_size=64, hidden_sizes=[16, 24, 32], num_attention_heads=[2, 2, 2], depths=[1, 1, 1], key_dim=[8, 8, 8]),
    "mobilenet_v1": dict(depth_multiplier=0.25), "mobilevit": dict(
        hidden_sizes=[8, 16, 16], neck_hidden_sizes=[8, 8, 8, 8, 16, 16, 32]),
    "poolformer": STAGES, "pvt_v2": STAGES | dict(num_attention_heads=[1, 2, 2, 4], sr_ratios=[4, 2, 1, 1]),
    "regnet": STAGES | dict(embedding_size=8, groups_width=8), "siglip_vision_model": PATCHES,
    "swinv2": dict(image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "yolos": PATCHES | dict(image_size=[48, 48], num_detection_tokens=4),
    "glpn": STAGES | dict(num_attention_heads=[1, 2, 2, 4]), "ijepa": PATCHES, "mobilevitv2": dict(width_multiplier=0.25),
    "swiftformer": dict(embed_dims=[8, 16, 24, 32], depths=[1, 1, 1, 1]),
    "vitdet": PATCHES | dict(pretrain_image_size=32, use_relative_position_embeddings=True, window_block_indices=[0], window_size=3),
}
SPEECH = {"data2vec-audio": WAVES, "hubert": WAVES, "sew": WAVES, "unispeech": WAVES, "wav2vec2-conformer": WAVES | dict(vocab_size=32),
          "wavlm": WAVES}

MODELS: dict[str, tuple[Callable[[], nn.Module], list[Source]]] = {
    **{name: (hub(name, TEXT | more), [text]) for name, more in ENCODERS.items()},
    **{name: (hub(name, config, "ForCausalLM"), [prompt]) for name, config in DECODERS.items()},
    **{name: (hub(name, config, "ForSeq2SeqLM"), [text, reply]) for name, config in TRANSLATORS.items()},
    **{name: (hub(name, config), [image(config.get("image_size", 64) if name != "yolos" else 32)])
       for name, config in VISION.items()},
    **{name: (hub(name, config, "ForCTC"), [noise("input_values", -40)]) for name, config in SPEECH.items()},
    "ast": (hub("audio-spectrogram-transformer", SMALL | dict(max_length=32, num_mel_bins=32)), [noise("input_values", 32, 32)]),
    "siglip": (hub("siglip", dict(text_config=TEXT, vision_config=PATCHES)), [prompt, image(32)]),
    "videomae": (hub("videomae", PATCHES | dict(num_frames=4)), [noise("pixel_values", 4, 3, 32, 32)]),
    "xlnet": (hub("xlnet", dict(vocab_size=99, d_model=32, n_layer=2, n_head=4, d_inner=48, use_mems_eval=False)), [text]),
    "fnet": (hub("fnet", TEXT), [prompt]),
    "blip": (hub("blip", dict(text_config=TEXT, vision_config=PATCHES)), [text, image(32)]),
    "patchtst": (hub("patchtst", dict(num_input_channels=3, context_length=16, patch_length=4, patch_stride=4, d_model=16,
                                      ffn_dim=24, num_hidden_layers=2), ""), [noise("past_values", 16, 3)]),
    "cells": (Cells, [noise("x", 4, 16)]),
    "gru": (Tagger, [noise("x", 7, 16)]),
    "transformer": (Translator, [noise("x", -1, 16), noise("y", -2, 16)]),
    "classifier": (classifier, [noise("input", 3, 16, 16)]),
    "vocoder": (vocoder, [noise("input", 4, -2)]),
}
# PyTorch fixes their length as it traces them, so only the batch varies.
FIXED_LENGTH = {"canine", "mamba", "rwkv", "sew", "vocoder"}


@torch.no_grad()
def export(folder: Path, build: Callable[[], nn.Module], sources: list[Source], length: int) -> None:
    torch.manual_seed(1)
    model = build().eval()
    # Ones, zeros and tiny weights would hide mistakes.
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter += 0.2 * torch.randn_like(parameter)
    seen, other = ({name: x for source in sources for name, x in source(*sizes).items()} for sizes in ((2, 9), (3, length)))
    dynamic = {name: {dim: torch.export.Dim.AUTO for dim in range(x.dim()) if x.size(dim) != other[name].size(dim)}
               for name, x in seen.items()}
    program = torch.export.export(model, (), seen, dynamic_shapes=dynamic)
    cases = []
    for inputs in (seen, other):
        outputs, replayed = (torch.utils._pytree.tree_leaves(call(**inputs)) for call in (model, program.module()))
        torch.testing.assert_close(replayed, outputs, rtol=1e-4, atol=1e-4)
        cases.append((inputs, {str(at): x.contiguous().clone() for at, x in enumerate(outputs)}))
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, folder / "model.pt2")
    for number, (inputs, expected) in enumerate(cases):
        save_file(inputs, folder / f"{number}.in.safetensors")
        save_file(expected, folder / f"{number}.out.safetensors")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for model_name in sys.argv[2:] or MODELS:
        try:
            export(Path(sys.argv[1], model_name), *MODELS[model_name], 9 if model_name in FIXED_LENGTH else 14)
        except Exception as error:
            print(f"PyTorch cannot export {model_name}: {str(error).strip()[:200]!r}", flush=True)
