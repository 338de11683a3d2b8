#!/usr/bin/env python3
"""Makes the small tokenizers in this folder, and what transformers and llama.cpp make of them.

usage: make.py LLAMA_TOKENIZE
needs: transformers, gguf
"""
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
TEXTS = [
    "3333+777 and 1234567.89", "Hello there", " Hello  there,   you    ", "\n\n\ta\r\n \n  b\n",
    "日本語のテキスト、歪 हिन्दी", "🦀🦀 crab 👩‍🚀", "We'RE here, I'll say camelCase HTTPServer's",
    "x=`y`+$5;/\n/ (ok)!\n\n", "", "a" + " " * 37 + "b", "naïve Ünï ½",
]
FAMILIES = ["gpt-2", "smollm", "starcoder", "llama-bpe", "dbrx", "qwen2", "qwen35", "gpt-4o", "tekken",
            "falcon", "default"]
LLAMA3 = (r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
          r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
TEMPLATE = ("{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
            "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")
MESSAGES = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "\nIs 1 < 2 & 'é' > \"a\"?"},
            {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes."}, {"role": "user", "content": "Why? <"}]
TOOLS = [{"name": "f<é>", "description": "a\tb 🦀", "parameters": {"z": [1, 2.5, None, True], "a": {}, "e": []}}]
TEMPLATES = [
    TEMPLATE,
    "{% for m in messages[::-1] %}\n  {% if loop.first %}\n{{ m['role'] | upper }}\n  {% endif %}\n{{ loop.index0 }}"
    "{% endfor %}\n",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% if m.role.startswith(('us', 'x')) %}"
    "{% set ns.n = ns.n + 1 %}{% continue %}{% endif %}{{ m.content.strip() }}{% endfor %}{{ ns.n }}{{ eos_token }}",
    "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1].lstrip('\\n') }}<|im_end|>{% endfor %}",
    "{{ tools | tojson }}{{ tools | tojson(indent=2) }}{{ messages[1] | tojson(ensure_ascii=True) }}"
    "{{ tools[0] | tojson(separators=(',', ':'), sort_keys=True, ensure_ascii=True) }}",
    "{{ tools }}{{ messages[1] }}{{ none }}{{ true }}{{ 7 / 2 }}{{ 7 // 2 }}{{ missing }}{{ [1, 'a'] | string }}",
    "{%- for m in messages -%}\r\n{%- generation -%} {{ m.content | trim }} {%- endgeneration %}\r\n|\r\n{% endfor %}",
    "{% macro turn(m) %}[{{ m.get('name', m.role).title() }}]{% endmacro %}"
    "{% for m in messages | selectattr('role', 'equalto', 'user') | list %}{{ turn(m) }}{% endfor %}"
    "{% for k, v in tools[0].items() if v is string %}{{ k ~ '=' ~ v | length }}{% endfor %}",
    "{{ 'a.b.c'.rsplit('.', 1) }}{{ 'abc'.removeprefix('a').removesuffix('c') }}{{ strftime_now('%Y') | length }}"
    "{{ documents is none }}{{ messages[0].content[1:3] }}{{ messages[0].content is iterable }}"
    "{{ none is iterable }}{{ 'a' is sequence }}{{ messages[0].tool_calls | length }}",
]


def byte_level() -> Tokenizer:
    """Trained on unsplit text, so that its merges cross every joint and each way of splitting shows."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pairs = [text[i:i + n] for text in TEXTS for n in (2, 3) for i in range(len(text))]
    tokenizer.train_from_iterator(pairs, trainers.BpeTrainer(vocab_size=600, initial_alphabet=to_bytes.alphabet()))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA3), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def sentencepiece() -> Tokenizer:
    """Llama 2's arrangement: every cut of a piece is a merge, in the order of the pieces."""
    trained = Tokenizer(models.BPE())
    words = [text.replace(" ", "▁") for text in TEXTS if text.isascii() and "\n" not in text]
    trained.train_from_iterator(words + ["▁<s", "s>", "</"], trainers.BpeTrainer(vocab_size=90))
    pieces = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += sorted(trained.get_vocab(), key=trained.token_to_id)
    merges = [(p[:i], p[i:]) for p in pieces for i in range(len(p), 0, -1) if p[:i] in pieces and p[i:] in pieces]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


def save(name: str, tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(HERE / name)
    tokenizer.save(str(HERE / name / "tokenizer.json"), pretty=False)
    return wrapped


def write_gguf(name: str, path: Path, pre: str | None) -> None:
    spec = json.loads((HERE / name / "tokenizer.json").read_text())
    added = {token["content"]: token for token in spec["added_tokens"]}
    tokens = list(spec["model"]["vocab"] | added)
    kinds = [2 if t == "<unk>" else 4 - added[t]["special"] if t in added else 6 if t[:3] == "<0x" else 1
             for t in tokens]
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model("gpt2" if pre else "llama")
    if pre:
        out.add_tokenizer_pre(pre)
    else:
        out.add_token_scores([-float(i) for i in range(len(tokens))])
    out.add_token_list(tokens)
    out.add_token_types(kinds)
    gguf.SpecialVocab(HERE / name, load_merges=bool(pre)).add_to_gguf(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()


def llama_cpp(pre: str) -> list[list[int]]:
    with tempfile.NamedTemporaryFile() as file:
        write_gguf("chat", Path(file.name), pre)
        command = [sys.argv[1], "-m", file.name, "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"]
        return [json.loads(subprocess.check_output(command, input=text.encode())) for text in TEXTS]


chat, pieces = save("chat", byte_level()), save("sentencepiece", sentencepiece())
write_gguf("chat", HERE / "chat/vocab.gguf", "llama-bpe")
write_gguf("sentencepiece", HERE / "sentencepiece/vocab.gguf", None)
rendered = [chat.apply_chat_template(MESSAGES, TOOLS, chat_template=t, tokenize=False, add_generation_prompt=True)
            for t in TEMPLATES]
expected: dict[str, Any] = {
    "texts": TEXTS, "chat": chat(TEXTS).input_ids, "sentencepiece": pieces(TEXTS).input_ids,
    "families": {pre: llama_cpp(pre) for pre in FAMILIES},
    "messages": MESSAGES, "tools": TOOLS,
    "templates": [{"source": source, "text": text, "ids": chat.encode(text, add_special_tokens=False)}
                  for source, text in zip(TEMPLATES, rendered)],
}
(HERE / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")
