"""Every optimizer of `torch.optim` and `pytorch-optimizer` on two ranks, with a resume, beside a plain loop.

    pip install pytorch-optimizer
    python scripts/optimizers_matrix.py [CLASS ...]

Each trains a tiny Llama under FSDP, and then resumes under tensor parallel. The plain loop gets the same gradients.
An optimizer that draws random numbers is compared with one process of the trainer instead.
"""

import contextlib
import io
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pytorch_optimizer
import torch

from tests.optim import replayed
from torchtitan_like import ConfigError, Trainer
from torchtitan_like.launch.spawn import run_ranks

TOLERANCE = 1e-3
"""Of how far a parameter has moved."""


def class_names() -> list[str]:
    names = []
    for module in (torch.optim, pytorch_optimizer):
        classes = {name: x for name, x in vars(module).items() if isinstance(x, type)}
        names += [f"{module.__name__}.{name}" for name, x in classes.items() if issubclass(x, torch.optim.Optimizer)]
    return names


def train_all(folder: str, runs: dict[str, Any]) -> None:
    """Each result goes to a file, since a pipe would take a descriptor for each tensor."""
    for name, configs in runs.items():
        result: Any
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                result = replayed.train_in_two_halves(configs)
        except ConfigError as error:
            result = str(error)
        if torch.distributed.get_rank() == 0:
            torch.save(result, Path(folder, f"{name}.pt"))


def works_plainly(name: str, sample: replayed.Watch) -> bool:
    try:
        weights = replayed.plain_loop(name, sample.first, sample.gradients)
    except Exception:
        return False
    return all(weight.isfinite().all() for weight in weights.values())


def verdict(folder: str, name: str, result: Any) -> str:
    if isinstance(result, str):
        return "refused"
    first, gradients, last, owned = result
    wanted, again = (replayed.plain_loop(name, first, gradients) for _ in range(2))
    how = "on owners" if owned else "on shards"
    if replayed.difference(first, again, wanted) > 0:
        watch, how = replayed.Watch(given=gradients), "with its own random draws"
        Trainer(replayed.config_for(folder, name, "dp_shard=1", f"{name}-alone"), [watch]).train()
        wanted = watch.last
    return f"the same, {how}" if replayed.difference(first, last, wanted) < TOLERANCE else "DIFFERENT"


def main() -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Like a rank: the eigenvectors of a singular matrix follow from the rounding.
    names = [name for name in class_names() if not sys.argv[1:] or name.rpartition(".")[2] in sys.argv[1:]]
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        sample = replayed.Watch()
        Trainer(replayed.config_for(folder, "torch.optim.AdamW", "dp_shard=1", "sample"), [sample]).train()
        working = [name for name in names if works_plainly(name, sample)]
        found["fails in the plain loop"] = [name for name in names if name not in working]
        layouts = ("dp_shard=2", "tp=2")
        runs = {name: [replayed.config_for(folder, name, layout, name) for layout in layouts] for name in working}
        run_ranks(2, train_all, folder, runs, timeout=7200)
        for name in working:
            result = torch.load(Path(folder, f"{name}.pt"))
            found[verdict(folder, name, result)].append(name)
            if isinstance(result, str):
                print(result)
    for outcome, members in sorted(found.items()):
        print(f"\n{outcome} ({len(members)}):", ", ".join(name.replace("pytorch_optimizer.", "") for name in members))
    return 1 if found["DIFFERENT"] else 0


if __name__ == "__main__":
    sys.exit(main())
