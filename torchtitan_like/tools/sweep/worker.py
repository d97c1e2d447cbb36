"""The process of one `tune` trial: `python worker.py OBJECTIVE.json [TRIAL_FOLDER]`.

Without a folder it only loads the objective and runs its imports. It imports nothing of ours, to start quickly.
"""

import base64
import json
import math
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(shipment: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    if "source" in shipment:
        names: dict[str, Any] = {"__name__": "objective"}
        exec(compile(shipment["source"], "objective", "exec"), names)
        return names[shipment["name"]]
    return pickle.loads(base64.b64decode(shipment["pickle"]))  # The caller's own code, which `tune` wrote.


def rehearse(shipment: dict[str, Any]) -> None:
    place = "loading it"
    try:
        load(shipment)
        for where, statement, package in shipment["imports"]:
            place = f"{where}: `{statement}`"
            exec(statement, {"__name__": "objective", "__package__": package})
    except Exception as error:
        sys.exit(f"{place}: {type(error).__name__}: {error}")


def call(shipment: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    try:
        result = load(shipment)(params)
    except Exception as error:
        traceback.print_exc()
        return {"reason": f"the objective raised {type(error).__name__}: {str(error)[:400]}"}
    try:
        number = result.item() if hasattr(result, "item") else result  # A numpy or torch scalar.
        value = math.nan if isinstance(number, str | bytes | bool) else float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        value = math.nan
    if math.isfinite(value):
        return {"value": value}
    return {"reason": f"the objective returned {repr(result)[:100]}, which is not a finite number"}


if __name__ == "__main__":
    objective = json.loads(Path(sys.argv[1]).read_bytes())
    if len(sys.argv) == 2:
        rehearse(objective)
    else:
        folder = Path(sys.argv[2])
        outcome = call(objective, json.loads((folder / "params.json").read_bytes()))
        (folder / "result.json").write_text(json.dumps(outcome))
