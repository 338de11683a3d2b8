#!/usr/bin/env python3
"""Make two tiny embedding models, and record what sentence-transformers computes with them.

bert/ also holds a model.gguf in llama.cpp's layout, written by the `gguf` package.

usage: make.py
needs: torch, transformers, sentence-transformers, gguf
"""
import json
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

HERE = Path(__file__).parent
WIDTH = 32
SIZES: dict[str, Any] = dict(hidden_size=WIDTH, intermediate_size=32, num_hidden_layers=2,
                             num_attention_heads=2, initializer_range=0.3)
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["[unused0]", "the", "cat", "dog", "sit", "run", "##ning", "cafe", "猫", *".,!'#"]
VOCABULARY = [*SPECIAL, *WORDS, *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
TEXTS = ["The cat sits.", "Dogs' running, CAFÉ! 猫猫 ∑x", "a [SEP] ##b", "run", "the dog " * 150]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def save(name: str, model: Any, tokenizer: Any, length: int, tail: list[Any]) -> dict[str, Any]:
    for key, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        body = Transformer(scratch, max_seq_length=length)
        shutil.rmtree(HERE / name, ignore_errors=True)
        SentenceTransformer(modules=[body, *tail]).save(str(HERE / name), create_model_card=False)

    def embed(embedder: SentenceTransformer) -> list[list[float]]:
        return [[round(x, 6) for x in embedder.encode(text).tolist()] for text in TEXTS]

    pooled = {mode: embed(SentenceTransformer(modules=[body, Pooling(WIDTH, mode)])) for mode in MODES}
    return dict(own=embed(SentenceTransformer(str(HERE / name))), pooled=pooled,
                ids=[tokenizer(text)["input_ids"] for text in TEXTS[:-1]])


def write_gguf(model: Any, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(2)
    writer.add_context_length(model.config.max_position_embeddings)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(32)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(model.config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.CLS)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([token if token.startswith("[") else token[2:] if token.startswith("##")
                           else "\u2581" + token for token in VOCABULARY])
    writer.add_token_types([3 if token in SPECIAL else 1 for token in VOCABULARY])
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)
    writer.add_mask_token_id(4)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    for key, tensor in model.state_dict().items():
        if not key.startswith("pooler"):
            writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


torch.manual_seed(0)
bert = transformers.BertModel(transformers.BertConfig(
    vocab_size=len(VOCABULARY), max_position_embeddings=64, **SIZES))
pieces = transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)})
expected = dict(texts=TEXTS, bert=save("bert", bert, pieces, 48, [Pooling(WIDTH, "mean"), Normalize()]))
write_gguf(bert, HERE / "bert/model.gguf")

merges = transformers.PreTrainedTokenizerFast(
    tokenizer_file=str(HERE / "../text/chat/tokenizer.json"), pad_token="<|im_end|>")
decoder = transformers.Qwen3Model(transformers.Qwen3Config(
    vocab_size=len(merges), max_position_embeddings=512, num_key_value_heads=1, head_dim=16, **SIZES))
expected["decoder"] = save("decoder", decoder, merges, 200, [Pooling(WIDTH, ("lasttoken", "max"))])
(HERE / "expected.json").write_text(json.dumps(expected, separators=(",", ":")))
