"""Trains random combinations of features, and compares each with the plain loop of `verify` and an unbroken run.

    python scripts/combinations.py --draws 200

A draw takes a family, a layout, an optimizer, plugins, an objective, a precision, a form of data and an interruption.
It must match, or be refused at a start. Draw N is the same in every call, so `--only N` repeats it.
"""

import argparse
import json
import math
import os
import random
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests import families
from tests.exact.runs import differences
from tests.images import pictures
from tests.tiny import tiny_config, write_corpus
from torchtitan_like import Callback, Trainer
from torchtitan_like.callback import StepResult, TrainState
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics import read_records
from torchtitan_like.runtime import world
from torchtitan_like.runtime.layouts import Layout, all_layouts
from torchtitan_like.tools.verify.files import path_of
from torchtitan_like.tools.verify.reference import record_plain
from torchtitan_like.tools.verify.runs import gather

Settings = dict[str, Any]
STEPS = 4
# Without `training.exact`: the relative error allowed in a logged figure, and in the weights beside how far they moved.
FLOAT32, ROUNDED = (1e-4, 1e-3), (3e-2, 0.2)
SHAPE = dict.fromkeys(f"model.args.{key}" for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim"))
SIZES = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
GROUPED = SIZES | {"intermediate_size": 48, "head_dim": 8, "num_key_value_heads": 2}
# The config.json of models of `transformers`, by type.
OUTSIDE = {
    "gemma2": GROUPED | {"sliding_window": 5},
    "gpt2": SIZES | {"n_positions": 64, "bos_token_id": 256, "eos_token_id": 256},
    "mixtral": GROUPED | {"num_local_experts": 4},
}
VALIDATION = {"validation.enable": True, "validation.fraction": 0.3, "validation.steps": 1}
SCHEDULE = "parallelism.pipeline_parallel_schedule"
SCHEDULES = ("1F1B", "GPipe", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")

# One of each row is drawn. FOLDER stands for the folder of `write_inputs`, and WIDTH for the family's word for it.
CHOICES: list[dict[str, Settings]] = [
    {
        "llama3": {"model.args.n_layers": 4},
        "tied": {"model.args.n_layers": 4, "model.args.tie_embeddings": True},
        "qwen3_moe": families.QWEN3_MOE,
        "deepseek": families.DEEPSEEK,
        "mtp": families.MTP,
        "gpt_oss": families.GPT_OSS,
        "qwen3_next": families.QWEN3_NEXT,
        "vision": pictures.VISION | {"model.args.n_layers": 4},
        **{kind: SHAPE | {"model.name": "transformers", "model.flavor": f"FOLDER/{kind}"} for kind in OUTSIDE},
    },
    {
        # With the usual epsilon, Adam turns the rounding in a gradient of zero into a whole step.
        "adamw": {"optimizer.eps": 1e-4},
        "sgd": {"optimizer.name": "SGD", "optimizer.lr": 0.05, "optimizer.momentum": 0.9},
        "muon": {"optimizer.name": "Muon", "optimizer.eps": 1e-4},
        "narrow-state": {"optimizer.state_dtype": "bfloat16", "optimizer.eps": 1e-4},
        "scaled-muon": {"optimizer.name": "Muon", "optimizer.eps": 1e-4, "model.base_args.WIDTH": 16},
        "groups": {"optimizer.eps": 1e-4, "optimizer.groups": [{"pattern": "*.1.*", "name": "SGD", "lr": 0.05}]},
        # The first acts on each element alone, and the second needs whole matrices.
        "nadam": {"optimizer.name": "torch.optim.NAdam", "optimizer.args": {"eps": 1e-4}},
        "adafactor": {"optimizer.name": "torch.optim.Adafactor", "optimizer.args": {"eps": [1e-4, 1e-3]}},
    },
    {"": {}, "lora": {"plugins.lora.rank": 2}, "freeze": {"plugins.freeze.patterns": "0"}},
    {"": {}, "ema": {"plugins.ema.decay": 0.5}, "watch": {"plugins.watch": True}},
    {
        "": {},
        "z-loss": {"training.z_loss": 0.01},
        "teacher": {"distillation.teacher": "sample-teacher"},
        "dpo": {"plugins.dpo.beta": 0.5},
    },
    {
        "": {},
        "exact": {"training.exact": True},
        "exact-bfloat16": {"training.exact": True, "training.mixed_precision_param": "bfloat16"},
        "uneven-batch": {"training.global_batch_size": 5},
    },
    {
        "text": {},
        "csv": {"training.dataset_path": "FOLDER/texts.csv"},
        "chats": {"training.dataset_path": "FOLDER/chats.jsonl", "data.chat_template": "plain", "training.seq_len": 64},
        "mix": {
            "training.dataset_path": None,
            "data.sources": [
                {"path": "FOLDER/corpus.jsonl", "name": "first", "weight": 3},
                {"path": "FOLDER/texts.csv", "weight": 1},
            ],
            "data.weight_schedule": [{"step": 3, "weights": {"first": 0.5}}],
            "data.skip_steps": [2],
        },
        "stream": {
            "training.dataset_path": None,
            "data.sources": [{"path": "FOLDER/parts", "stream": True}],
            "data.stream_window": 2,
        },
        "stages": {
            "training.seq_len_schedule": [{"step": 3, "seq_len": 32}],
            "training.batch_size_schedule": [{"step": 2, "global_batch_size": 6}],
        },
    },
    {"": {}, "documents": {"data.document_masking": True}},
    {
        "": {},
        "validation": VALIDATION,
        "tasks": VALIDATION | {"validation.tasks": [{"path": "FOLDER/questions.jsonl"}]},
    },
]
# After one of these has been drawn, its data takes the place of the row of data. A third of the captions have no image.
OWN_DATA: dict[str, dict[str, Settings]] = {
    "vision": {"images": {"training.dataset_path": "FOLDER/captions.jsonl"}},
    "dpo": {"pairs": {"training.dataset_path": "FOLDER/pairs.jsonl", "training.seq_len": 64}},
}
# Drawn anew for each start, and left out of the one process.
ARRANGEMENTS: list[dict[str, Settings]] = [
    {"": {}, **{mode: {"activation_checkpoint.mode": mode} for mode in ("selective", "full")}},
    {"": {}, **{mode: {"parallelism.fsdp_reshard_after_forward": mode} for mode in ("always", "never")}},
    {"": {"checkpoint.async_mode": "disabled"}, "async": {}},
    {name: {SCHEDULE: name} for name in SCHEDULES},
]
PLAIN = {"training.mixed_precision_param": "float32", "training.exact": False, "checkpoint.enable": False}
EXPERTS = {"qwen3_moe", "deepseek", "mtp", "gpt_oss", "qwen3_next", "mixtral"}


class Crash(Exception):
    pass


@dataclass
class Interrupt(Callback):
    """Ends the run after `step`: with a checkpoint, or by a crash that loses the steps since the last one."""

    step: int
    crash: bool

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.step == self.step:
            if self.crash:
                raise Crash
            trainer.stop_reason = "interrupted"


@dataclass
class Start:
    config: JobConfig
    ranks: int
    outcome: Path  # Once it has ended, holds why it was refused or failed, or nothing.
    interrupt: Interrupt | None = None


@dataclass
class Draw:
    name: str
    starts: list[Start]  # The unbroken run, then each start of the other.
    plain: JobConfig  # Its dump folder gets the plain loop's record.


def write_inputs(folder: Path) -> None:
    texts = [json.loads(line)["text"] for line in write_corpus(folder / "corpus.jsonl").read_text().splitlines()]
    (folder / "texts.csv").write_text("\n".join(["text", *texts]))
    turns = [[{"role": "user", "content": text[:6]}, {"role": "assistant", "content": text[:12]}] for text in texts]
    questions = [{"question": text[:8], "choices": ["the", "loss"], "answer": 1} for text in texts[:5]]
    pairs = [{"prompt": text[:6], "chosen": text[:12], "rejected": text[::-1][:9] + "!"} for text in texts]
    files = {"chats": [{"messages": pair} for pair in turns], "questions": questions, "pairs": pairs}
    files |= {f"parts/{part}": [{"text": text} for text in texts[part::6]] for part in range(6)}
    (folder / "parts").mkdir(exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    pictures.captions(folder, count=40)
    for kind, fields in OUTSIDE.items():
        (folder / kind).mkdir(exist_ok=True)
        (folder / kind / "config.json").write_text(json.dumps({"model_type": kind} | fields))


def pick(chance: random.Random, rows: list[dict[str, Settings]]) -> tuple[list[str], Settings]:
    names, settings = list[str](), Settings()
    for row in rows:
        if "text" in row:
            row = next((OWN_DATA[name] for name in names if name in OWN_DATA), row)
        names.append(chance.choice(list(row)))
        settings |= row[names[-1]]
    return [name for name in names if name], settings


def draw(number: int, folder: Path) -> Draw:
    chance = random.Random(number)
    names, settings = pick(chance, CHOICES)
    width = "hidden_size" if names[0] in OUTSIDE else "dim"
    settings = json.loads(json.dumps(settings).replace("WIDTH", width).replace("FOLDER", str(folder)))
    settings |= {"training.steps": STEPS, "training.local_batch_size": 2, "checkpoint.interval": 1}
    layouts = [layout for ranks in (1, 2, 3, 4) for layout in all_layouts(ranks, names[0] in EXPERTS)]
    layouts = [layout for layout in layouts if layout.cp < 3 and layout.tp < 3 and layout.ep != 3 and layout.pp < 3]
    first, alone = chance.choice(layouts[1:]), Layout()
    if settings.get("training.exact"):  # The other degrees belong to such a run.
        alone = first.fewest_ranks()
        layouts = [layout for layout in layouts if layout.fewest_ranks() == alone]
    interrupt = chance.choice([None, Interrupt(2, crash=False), Interrupt(3, crash=True)])

    def start(run: str, index: int, layout: Layout, own: Settings, interrupt: Interrupt | None = None) -> Start:
        config = tiny_config(folder, settings | own | layout.overrides(), f"{number}-{run}")
        return Start(config, layout.world_size, folder / f"{number}-{index}.outcome", interrupt)

    starts = [start("unbroken", 0, alone, {})]
    for layout, ends in [(first, interrupt), *([(chance.choice(layouts), None)] if interrupt else [])]:
        arranged, own = pick(chance, ARRANGEMENTS if layout.pp > 1 else ARRANGEMENTS[:-1])
        names += [f"[{' '.join([str(layout), *arranged])}]", *(["crash" if ends.crash else "stop"] if ends else [])]
        starts.append(start("drawn", len(starts), layout, own, ends))
    return Draw(f"{number}: {' '.join(names)}", starts, start("plain", 0, Layout(), PLAIN).config)


def train_each(starts: list[Start]) -> None:
    for start in starts:
        outcome = ""
        try:
            trainer = Trainer(start.config, [start.interrupt] if start.interrupt else [])
        except ConfigError as error:
            outcome = f"refused: {error}"
        else:
            with suppress(Crash):
                trainer.train()
        world.wait_for_all()
        if world.rank() == 0:
            start.outcome.write_text(outcome)


def train_plainly(configs: list[JobConfig]) -> None:
    for config in configs:
        (folder := Path(config.job.dump_folder, "record")).mkdir(parents=True)
        gather(config, folder, must_save=False)
        record_plain(config, folder, folder, STEPS)


def launch(starts: list[Start]) -> None:
    """One launch of ranks for all starts of a size, and another after each that fails."""
    by_ranks = defaultdict(list)
    for start in starts:
        by_ranks[start.ranks].append(start)
    for ranks, group in by_ranks.items():
        while waiting := [start for start in group if not start.outcome.exists()]:
            try:
                run_ranks(ranks, train_each, waiting, timeout=120 + 30 * len(waiting))
            except (ConfigError, RunError) as error:
                next(start for start in waiting if not start.outcome.exists()).outcome.write_text(f"failed: {error}")


def setback(drawn: Draw) -> str:
    return "".join(start.outcome.read_text() for start in drawn.starts if start.outcome.exists())


def weights(config: JobConfig, step: int) -> torch.Tensor:
    saved = open_checkpoint(Path(config.job.dump_folder, config.checkpoint.folder, f"step-{step}"))
    return torch.cat([saved.read(key).double().flatten() for key in sorted(saved.index) if key.startswith("model")])


def figures(config: JobConfig) -> list[tuple[str, float]]:
    kept = ("loss", "val_loss", "val_answer", "grad_norm", "weight_norm", "activation_", "attention_logit")
    records = read_records(config.job.dump_folder)
    return sorted((f"{key} of step {r['step']}", r[key]) for r in records for key in r if key.startswith(kept))


def against_plain(config: JobConfig, record: Path) -> tuple[str | None, float]:
    """The first figure that differs, and the error in the last weights beside how far they moved."""
    is_rounded = "bfloat16" in (config.optimizer.state_dtype, config.training.mixed_precision_param)
    of_figures, of_weights = ROUNDED if is_rounded else FLOAT32
    logged = dict(figures(config))
    for step in range(1, STEPS + 1):
        for key, wanted in load_file(path_of(record, "result", step)).items():
            name = f"{key.replace('gradient norm', 'grad_norm')} of step {step}"
            if not abs(logged[name] - wanted) <= of_figures * abs(wanted):
                return f"{name} is {logged[name]}, and {float(wanted)} in the plain loop", math.nan
    saved = open_checkpoint(Path(config.job.dump_folder, config.checkpoint.folder, f"step-{STEPS}"))
    first, last = (load_file(path_of(record, "weights", step)) for step in (0, STEPS))
    names = load_file(path_of(record, "gradients", 1)) if is_rounded else last  # Rounding may change experts' loads.
    errors = torch.cat([(saved.read_weight(name) - last[name]).flatten() for name in names])
    error = float(errors.norm() / torch.cat([(last[name] - first[name]).flatten() for name in names]).norm())
    return None if error <= of_weights else f"weights by {error:.0e} from the plain loop", error


def judge(drawn: Draw) -> str:
    if problem := setback(drawn):
        return problem
    unbroken, config = drawn.starts[0].config, drawn.starts[-1].config
    problem, of_plain = against_plain(config, Path(drawn.plain.job.dump_folder, "record"))
    if problem:
        return f"differs: {problem}"
    plainly = f"weights within {of_plain:.0e} of the plain loop"
    if config.training.exact:
        found = differences(config, unbroken)
        return f"differs: {', '.join(found[:4])}" if found else f"identical: {plainly}"
    of_figures, of_weights = ROUNDED if config.optimizer.state_dtype == "bfloat16" else FLOAT32
    ours, theirs = figures(config), figures(unbroken)
    if [name for name, _ in ours] != [name for name, _ in theirs]:
        return f"differs: the logs hold other figures, such as {sorted(dict(ours).keys() ^ dict(theirs).keys())[:4]}"
    for (name, value), (_, wanted) in zip(ours, theirs, strict=True):
        if not abs(value - wanted) <= of_figures * abs(wanted):
            return f"differs: {name} is {value}, not {wanted}"
    last = weights(unbroken, STEPS)
    error = float((weights(config, STEPS) - last).norm() / (last - weights(unbroken, 1)).norm())
    return f"matches: {plainly}" if error <= of_weights else f"differs: weights by {error:.0e}"


def check(numbers: Iterable[int], folder: Path) -> dict[str, str]:
    """Each draw's verdict, which starts with identical, matches, refused, differs or failed."""
    write_inputs(folder)
    draws = [draw(number, folder) for number in numbers]
    for index in range(3):
        launch([drawn.starts[index] for drawn in draws if index < len(drawn.starts) and not setback(drawn)])
    run_ranks(1, train_plainly, [drawn.plain for drawn in draws if not setback(drawn)])
    return {drawn.name: judge(drawn) for drawn in draws}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="these draws, in the place of a range")
    parser.add_argument("--first", type=int, default=0, help="the number of the first draw")
    options = parser.parse_args()
    os.environ["LOG_RANK"] = "none"
    numbers, tally = options.only or range(options.first, options.first + options.draws), Counter[str]()
    for at in range(0, len(numbers), 25):
        with tempfile.TemporaryDirectory() as folder:
            for name, verdict in check(numbers[at : at + 25], Path(folder)).items():
                print(f"{name}\n    {verdict}", flush=True)
                tally[verdict.partition(":")[0]] += 1
    print(", ".join(f"{count} {kind}" for kind, count in tally.most_common()))
    return 1 if tally["differs"] or tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
