"""Show that llama.cpp's server gives the tokens and the greedy text of `transformers`, and stops where an answer ends.

    micromamba create -p llama -c conda-forge llama.cpp
    python scripts/check_llama_cpp.py --server llama/bin/llama-server [--published]

Each case trains a tiny model on text and then on a few chats, and exports it both ways. `--published` adds
SmolLM2-135M-Instruct, which is downloaded.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from torchtitan_like import Trainer, load_config  # noqa: E402
from torchtitan_like.cli import main as command  # noqa: E402
from torchtitan_like.console import quiet  # noqa: E402

TEXT = "\n".join(page.read_text(encoding="utf-8")[:3000] for page in sorted((ROOT / "docs").glob("*.md")))
HARD_TEXT = TEXT[:20_000] + " I'LL  1234567 naïve 中文 мир \U0001f600\r\n\t x  1"
ANSWERS = {"What ends a loop?": "The break statement.", "Name a planet.": "Jupiter.", "Say hello.": "Hello there."}
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end_turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SHAPE = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16, "ffn_dim": 128}
STRETCHED = {"rope_theta": 100.0, "rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32}}
CASES: dict[str, dict[str, Any]] = {
    "llama3 on bytes": {"name": "llama3", "args": SHAPE},
    "llama3, stretched and tied": {"name": "llama3", "args": SHAPE | STRETCHED | {"tie_embeddings": True}},
    "qwen3 with YaRN": {"name": "qwen3", "args": SHAPE | STRETCHED | {"head_dim": 32}},
    "qwen3 with experts": {"name": "qwen3", "args": SHAPE | {"n_experts": 12, "top_k": 2, "expert_dim": 32}},
}
LIMIT = 64


def run(*arguments: Any) -> None:
    with redirect_stdout(sys.stderr):
        if command([str(each) for each in arguments]):
            sys.exit(f"{arguments[0]} failed")


def fine_tuned(folder: Path, model: dict[str, Any], on_bytes: bool) -> Path:
    """The second run takes its shape and its tokenizer from the first."""
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    (folder / "turns.jinja").write_text(TEMPLATE)
    if not on_bytes:
        specials = [f"--special-token=<|{name}|>" for name in ("user", "assistant", "end_turn")]
        run("tokenizer", "train", folder / "text.txt", "--vocab-size", 1024, "--out", folder / "tokenizer", *specials)
        model = model | {"tokenizer": str(folder / "tokenizer")}
    stages: dict[str, Any] = {
        "text.txt": {"model": model},
        "chats.jsonl": {
            "model": {"name": model["name"]},
            "checkpoint": {"initial_load_path": str(folder / "text")},
            "data": {"chat_template": "plain" if on_bytes else str(folder / "turns.jinja")},
        },
    }
    for (data, tables), seq_len, steps in zip(stages.items(), (128, 64), (40, 200), strict=True):
        training = {"dataset_path": str(folder / data), "seq_len": seq_len, "steps": steps, "local_batch_size": 3}
        job = {"dump_folder": str(folder / data.partition(".")[0])}
        with quiet(), redirect_stdout(None):
            Trainer(load_config(tables | {"job": job, "training": training, "optimizer": {"lr": 5e-3}})).train()
    return folder / "chats"


@contextmanager
def serving(server: str, file: Path) -> Iterator[Any]:
    """On a free port of this machine. The cache is in float32, as that of `transformers` is."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as answer:
            return json.load(answer)

    flags = f"--host 127.0.0.1 --port {port} -np 1 -t 1 -fa off -ctk f32 -ctv f32".split()
    with (log := file.with_suffix(".log")).open("w") as output:
        process = subprocess.Popen([server, "-m", file, *flags], stdout=output, stderr=output)
    try:
        while process.poll() is None:
            try:
                ask("health")
                break
            except OSError:
                time.sleep(0.2)
        else:
            sys.exit(log.read_text()[-2000:])
        yield ask
    finally:
        process.terminate()
        process.wait()


def faults(source: Path | str, folder: Path, server: str, context: int) -> Iterator[str]:
    run("export", source, folder / "hf", "--dtype", "float32")
    run("export", source, folder / "model.gguf", "--gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")
    with serving(server, folder / "model.gguf") as ask:
        if ask("tokenize", content=HARD_TEXT, add_special=True)["tokens"] != tokenizer.encode(HARD_TEXT):
            yield "the tokens differ"
        if (length := ask("v1/models")["data"][0]["meta"]["n_ctx_train"]) != context:
            yield f"its context is {length}, not {context}"
        ids = tokenizer.encode(TEXT[:500])[:90]
        wanted = model.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0, len(ids) :].tolist()
        answer = ask("completion", prompt=ids, n_predict=24, temperature=0, return_tokens=True, n_probs=1)
        if answer["tokens"] != wanted:
            yield f"after a long text it gives {answer['tokens']}, not {wanted}"
        ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max().item()
        if abs((theirs := answer["completion_probabilities"][0]["logprob"]) - ours) > 2e-3:
            yield f"its log-probability is {theirs}, not {ours}"
        for question in ANSWERS:
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            new = model.generate(**prompt, max_new_tokens=LIMIT, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            text, end = tokenizer.decode(new, skip_special_tokens=True), "stop" if len(new) < LIMIT else "length"
            choice = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=LIMIT)["choices"][0]
            if (choice["message"]["content"], choice["finish_reason"]) != (text, end):
                yield f"{question!r} gives {choice['message']['content']!r} ({choice['finish_reason']}), not {text!r}"
            if isinstance(source, Path) and text != ANSWERS[question]:
                yield f"the model did not learn to answer {question!r} and stop"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default="llama-server", help="the program")
    parser.add_argument("--published", action="store_true", help="also try SmolLM2-135M-Instruct")
    options, failed = parser.parse_args(), False
    for name in [*CASES, *(["HuggingFaceTB/SmolLM2-135M-Instruct"] if options.published else [])]:
        with tempfile.TemporaryDirectory() as folder:
            source = fine_tuned(Path(folder), CASES[name], "bytes" in name) if name in CASES else name
            found = list(faults(source, Path(folder), options.server, 128 if name in CASES else 8192))
        print(f"{name}: {'; '.join(found) or 'the same tokens, text and stops'}", flush=True)
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
