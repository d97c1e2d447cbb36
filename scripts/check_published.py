"""Take published models through import, task scores, a step and export, beside `transformers` and lm-eval.

    python scripts/check_published.py [HUB_ID ...]

The models are downloaded. All is computed in float32 on the CPU.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import lm_eval
import torch
import transformers
from huggingface_hub import hf_hub_download
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from torchtitan_like import Trainer, load_config  # noqa: E402
from torchtitan_like.cli import main as command  # noqa: E402
from torchtitan_like.console import quiet  # noqa: E402
from torchtitan_like.metrics.records import read_records  # noqa: E402

MODELS = {
    "openai-community/gpt2": "transformers",
    "distilbert/distilgpt2": "transformers",
    "HuggingFaceTB/SmolLM2-135M": "llama3",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama3",
}
CLOZE = {
    "The capital of France is": "Paris",
    "One, two, three,": "four",
    "The opposite of hot is": "cold",
    "Monday, Tuesday,": "Wednesday",
    "Roses are red, violets are": "blue",
    "She turned the key and opened the": "door",
    "The year  2000 was followed by the year": "2001",
    "Thank you very": "much",
}
TASK = """\
task: cloze
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{file}"}}}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{{{context}}}}"
doc_to_target: " {{{{answer}}}}"
metric_list: [{{metric: acc}}, {{metric: perplexity}}]
"""
FLOAT32 = "--training.mixed_precision_param=float32"
TOLERANCE = 1e-4


def run(*arguments: Any) -> str:
    with redirect_stdout(output := StringIO()):
        if command([str(each) for each in arguments]):
            sys.exit(f"{arguments[0]} failed")
    return output.getvalue()


def task_scores(name: str, folder: Path, model: Any, tokenizer: Any) -> Iterator[tuple[str, float, float]]:
    file = folder / "cloze.jsonl"
    file.write_text("".join(json.dumps({"context": q, "answer": a}) + "\n" for q, a in CLOZE.items()))
    (folder / "cloze.yaml").write_text(TASK.format(file=file))
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    report = lm_eval.simple_evaluate(HFLM(model, tokenizer=tokenizer), tasks=["cloze"], task_manager=manager)
    flags = ["--training.seq_len", 32, "--json"]
    ours = json.loads(run("eval", name, "--tasks", "cloze", "--include-path", folder, *flags))
    of_file = json.loads(run("eval", name, "--validation.tasks.0.path", file, *flags, FLOAT32))
    theirs = report["results"]["cloze"]
    yield "the harness's perplexity", ours["cloze/perplexity"], theirs["perplexity,none"]
    yield "the harness's accuracy", ours["cloze/acc"], theirs["acc,none"]
    yield "a task file's accuracy", of_file["acc/cloze"], theirs["acc,none"]


def step_and_export(name: str, folder: Path, model: Any, tokenizer: Any) -> Iterator[tuple[str, float, float]]:
    data = ROOT / ("train_configs/sample_chat.jsonl" if tokenizer.chat_template else "LICENSE")
    tables = {
        "job": {"dump_folder": str(folder / "run")},
        "model": {"name": MODELS.get(name, "transformers")},
        "checkpoint": {"initial_load_path": name, "initial_load_in_hf": True, "last_save_model_only": True},
        "training": {"dataset_path": str(data), "steps": 1, "seq_len": 192, "local_batch_size": 1},
        "optimizer": {"name": "SGD", "lr": 1e-3},
    }
    with quiet(), redirect_stdout(None):
        trainer = Trainer(load_config(tables, [FLOAT32]))
        sample = trainer.dataloader.corpus.sample(0)
        trainer.train()
    tokens = torch.tensor(sample.tokens.tolist())[None]
    labels = tokens if sample.trained is None else tokens.masked_fill(~torch.tensor(sample.trained), -100)
    with torch.no_grad():
        yield "the first loss", read_records(folder / "run")[0]["loss"], model(tokens, labels=labels).loss.item()
        run("export", folder / "run", folder / "trained")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained")(tokens).logits
        ours = trainer.model_parts[0].eval()(tokens)
    yield "the exported logits", 1 + ((ours - theirs).abs().max() / theirs.abs().max()).item(), 1
    exported, text = transformers.AutoTokenizer.from_pretrained(folder / "trained"), tokenizer.decode(tokens[0])
    yield "the exported tokens", exported.encode(text) == tokenizer.encode(text), True


def round_trip(name: str, folder: Path) -> Iterator[tuple[str, float, float]]:
    run("export", name, folder / "same")
    before, after = load_file(hf_hub_download(name, "model.safetensors")), load_file(folder / "same/model.safetensors")
    same = [key for key, x in after.items() if key in before and x.dtype == before[key].dtype and x.equal(before[key])]
    yield "tensors that come back", len(same), len(before.keys() | after.keys())
    files = [file for file in (folder / "same").glob("*.json") if file.name != "generation_config.json"]
    same = [json.loads(x.read_bytes()) == json.loads(Path(hf_hub_download(name, x.name)).read_bytes()) for x in files]
    yield "JSON files that come back", sum(same), len(files)


def main() -> int:
    failed = False
    for name in sys.argv[1:] or MODELS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        with tempfile.TemporaryDirectory() as place:
            given = name, Path(place), model, tokenizer
            for what, ours, theirs in (*task_scores(*given), *step_and_export(*given), *round_trip(*given[:2])):
                is_right = abs(ours - theirs) <= TOLERANCE * abs(theirs)
                print(f"{name}: {what}: {ours:.7g} and {theirs:.7g}{'' if is_right else '  WRONG'}", flush=True)
                failed |= not is_right
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
