"""The names of tensors in a checkpoint. None depends on the layout, except that of a per-rank loader state."""

from urllib.parse import quote, unquote

WEIGHTS = "model/"  # + the weight's name
OPTIMIZER = "optimizer/"  # + the parameter's name + "/" + the state's name
OPTIMIZER_JSON = "optimizer-json/"  # + the parameter's name: its state that is no tensor, as bytes of JSON
DATALOADER_JSON = "dataloader-json/"  # + the data rank
CALLBACKS = "callback/"
EVALUATION_WEIGHTS = "evaluation weights"  # The callback that has those of a schedule-free optimizer.


def callback_prefix(callback: str) -> str:
    return f"{CALLBACKS}{join((callback,))}/"


def join(path: tuple[str, ...]) -> str:
    return "/".join(quote(part, safe="") for part in path)


def split(key: str) -> tuple[str, ...]:
    return tuple(unquote(part) for part in key.split("/"))
