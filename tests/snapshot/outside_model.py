"""A user's model file, for tests that edit it while runs are using it."""

SOURCE = """
import os, time
from pathlib import Path
from torchtitan_like import TrainSpec, register_train_spec
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from neighbour import NEIGHBOUR

EDITION = "first"

def report(theta):
    Path(f"seen/{os.getpid()}").write_text(f"{EDITION} {NEIGHBOUR} {theta:g}")
    while theta == 200 and Path("hold").exists():
        time.sleep(0.05)
    if theta == 300:
        raise ZeroDivisionError("a bug in the model")

class Edited(Llama):
    def __init__(self, args):
        super().__init__(args)
        self.register_forward_pre_hook(lambda *_: report(args.rope_theta))

register_train_spec("edited", TrainSpec(Edited, {"only": LlamaArgs(dim=32, n_layers=1, n_heads=4)}))
"""


def write_model(folder, edition):
    folder.mkdir(exist_ok=True)
    (folder / "my_model.py").write_text(SOURCE.replace('"first"', repr(edition)))
    (folder / "neighbour.py").write_text(f"NEIGHBOUR = {edition!r}")


def seen(project):
    """What each process that ran the model reported: both files' editions, and its rope_theta."""
    return sorted(path.read_text() for path in (project / "seen").iterdir())
