"""`eval`: measure a trained model."""

import argparse
import json
import math
from collections.abc import Sequence

from torchtitan_like.cli.generate import add_run
from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config.overrides import split_flags
from torchtitan_like.errors import require_extra

_FOR_TASKS = ("training.seq_len", "training.local_batch_size")
_FOR_LOSS = (
    *_FOR_TASKS,
    *(f"training.{key}" for key in ("global_batch_size", "mixed_precision_param")),
    *(f"validation.{key}" for key in ("dataset", "dataset_path", "sources", "fraction", "steps", "tasks")),
    *(f"data.{key}" for key in ("sources", "document_masking", "chat_template", "parse_special_tokens")),
    *(f"data.{key}" for key in ("on_error", "cache_folder")),
)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("eval", overrides=True)
    parser.epilog = f"These settings of the run may be overridden: {', '.join(_FOR_LOSS)}"
    add_run(parser, or_imported=True)
    add = parser.add_argument
    add("--data", metavar="PATH", help="a file, folder, glob or URL, read whole (default: the run's validation data)")
    add(
        "--tasks", metavar="A,B", help="lm-evaluation-harness tasks to run, in place of the loss unless --data is given"
    )
    add("--include-path", metavar="FOLDER", help="with --tasks: a folder of your own task files")
    add("--limit", type=positive_int, metavar="N", help="with --tasks: examples of each task (default: all)")
    add("--num-fewshot", type=int, metavar="N", help="with --tasks: examples in each prompt (default: the task's)")
    add("--json", action="store_true", help="print one JSON object")
    options = parser.parse(arguments)
    options.tasks = (options.tasks or "").replace(",", " ").split()
    options.overrides += [] if options.data is None else [f"--validation.dataset_path={options.data}"]
    keys = [key for key, _ in split_flags(options.overrides)]
    for key in keys:
        if not key.startswith(_FOR_LOSS):
            parser.error(f"{key} has no bearing on eval")
    options.wants_loss = not options.tasks or not all(key in _FOR_TASKS for key in keys)
    has_new_data = any(key.startswith(("validation.dataset_path", "validation.sources")) for key in keys)
    if has_new_data and "validation.steps" not in keys:
        options.overrides.append("--validation.steps=-1")
    if has_new_data and not any(key.startswith("validation.tasks") for key in keys):
        options.overrides.append("--validation.tasks=[]")
    for name in ("include_path", "limit", "num_fewshot"):
        if getattr(options, name) is not None and not options.tasks:
            parser.error(f"--{name.replace('_', '-')} needs --tasks")
    if (options.num_fewshot or 0) < 0:
        parser.error("--num-fewshot must be 0 or more")
    for task in options.tasks:
        if task.lower().endswith((".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")):
            parser.error(f"--tasks takes names of the harness; score a file with --validation.tasks.0.path {task}")
    if options.tasks:
        require_extra("lm_eval", "eval", "--tasks")
    return options


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)

    from torchtitan_like.engine.hf_model import open_model
    from torchtitan_like.runtime.device import claim_device
    from torchtitan_like.tools.evaluate import evaluate

    trained = open_model(options.run, options.imports, [*options.overrides, f"--training.device={options.device}"])
    figures = evaluate(trained) if options.wants_loss else {}
    if options.tasks:
        from torchtitan_like.tools.harness import run_tasks

        limits = {"limit": options.limit, "num_fewshot": options.num_fewshot}
        figures |= run_tasks(trained, claim_device(options.device), options.tasks, options.include_path, **limits)
    if options.json:
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        print(json.dumps({"step": trained.step, **finite}))
    else:
        width = max(map(len, figures), default=0)
        print(*(f"{name:<{width}}  {value:.6g}" for name, value in figures.items()), sep="\n")
    return 0
