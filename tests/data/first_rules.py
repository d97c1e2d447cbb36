"""Data that release 0.1.0 read otherwise than a new run does.

first_rules.json holds what that release made of each: its loader's state after one step, and a hash of the next three.
"""

import gzip
import hashlib
import json
import struct

import numpy as np

from tests.data.corpora import config_for, jsonl, write

TEMPLATE = (
    "{{ mode }}{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
CHATS = [
    {"messages": [{"role": "user", "content": "Q"}, CALL], "tools": "[]", "system": "S"},
    {"messages": [{"role": "assistant", "content": "A", "reasoning": "R", "train": False}]},
    {"prompt": "Q", "completion": "A", "chat_template_kwargs": {"mode": "M"}},
    {"instruction": "Q", "output": "A"},
]
TOKENS = np.arange(200) % 9
CASES = {
    "splits": ("", {"train.jsonl": jsonl(["one"] * 20), "eval.jsonl": jsonl(["two"] * 20), "a.csv": b"text\nx"}, {}),
    "csv": ("a.csv", {"a.csv": b"prompt,completion\n" + b"Q,A\n" * 20}, {}),
    "megatron": (
        "a",
        {"a.bin": b"", "a.idx": b"", "a/cache/GPTDataset_indices/b.bin": TOKENS.astype("<u2").tobytes()},
        {},
    ),
    "olmo": (
        "a.npy",
        {"a.npy": TOKENS.astype("<u4").tobytes(), "a.csv.gz": gzip.compress(b"0,7\n7,200")},
        {"data.sources.0.format": "uint32"},
    ),
    "llm.c": (
        "a.bin",
        {"a.bin": struct.pack("<3i", 20240801, 7, 200).ljust(1024, b"\0") + (TOKENS + 127992).astype("<u4").tobytes()},
        {"data.sources.0.eos_id": 128000, "model.args.vocab_size": 128256},
    ),
    "chats": (
        "a.jsonl",
        {"a.jsonl": "\n".join(map(json.dumps, CHATS)).encode()},
        {"training.seq_len": 128, "data.on_error": "skip"},
    ),
}


def config_of(case, folder):
    path, files, settings = CASES[case]
    for name, data in files.items():
        write(folder / "data" / name, data)
    template = str(write(folder / "a.jinja", TEMPLATE.encode()))
    return config_for(
        folder, folder / "data" / path, {"data.chat_template": template, "data.document_masking": True} | settings
    )


def hashed(batches):
    return hashlib.sha256(json.dumps(batches, sort_keys=True).encode()).hexdigest()[:16]
