"""A sweep whose arms are sizes: loss against compute, and the prediction for a run that is not started."""

import io
import json
from functools import partial
from typing import Any

import numpy as np

from torchtitan_like.config import JobConfig, load_config
from torchtitan_like.config.load import merged, toml_without_secrets
from torchtitan_like.console import quiet
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cache import write_atomically
from torchtitan_like.tools.estimates import CONFIDENCE, PowerLaw, require_sizes
from torchtitan_like.tools.sweep.results import Replicates, SweepResult
from torchtitan_like.tools.sweep.settings import ARM, SweepFile
from torchtitan_like.tools.sweep.space import Space

VERSION = 1


class Ladder:
    """Building one checks it. `base` holds the tables of the sweep's config."""

    def __init__(self, sweep: SweepFile, space: Space, base: dict[str, Any]) -> None:
        self.sweep, self.base = sweep, base
        if sweep.direction != "minimize":
            raise ConfigError(f"a ladder fits a loss, which falls with compute, and metric is {sweep.metric}")
        if budgets := [key for key in space if key.startswith(("model.", "training."))]:
            raise ConfigError(f"a ladder cannot search {budgets[0]}, which may change the FLOPs; give it in the arms")
        point = {key: dimension.probes()[0] for key, dimension in space.items()}
        self.flops = {name: self._flops(load_config(base, sweep.overrides(point | {ARM: name}))) for name in sweep.arms}
        require_sizes(list(self.flops.values()))
        try:
            self.target = self._flops(self._predicted(point), planned=True)
        except ConfigError as error:
            raise ConfigError(f"predict: {error}") from None

    def _predicted(self, point: dict[str, Any]) -> JobConfig:
        return load_config(self.base, merged(self.sweep.set, self.sweep.predict or {}, point))

    def _flops(self, config: JobConfig, planned: bool = False) -> float:
        """The predicted run may be for another machine."""
        from torchtitan_like import engine
        from torchtitan_like.model.flops import needed_flops
        from torchtitan_like.runtime.device import CPU

        config.job.dump_folder = f"{self.sweep.folder}/predicted"
        with quiet():
            run = engine.resolve(config, None if planned else self.sweep.nproc, planned=CPU, runs_model=False)
        training = run.config.training
        return float(training.cost_after(training.steps, partial(needed_flops, run.blueprint, run.model_args)))

    def report(self, result: SweepResult) -> str:
        """Fit each size's best setting. Writes ladder.json, ladder.png and predicted.toml."""
        best: dict[str, Replicates] = {}
        for each in result.settings:
            if each.worst.state == "complete":
                best.setdefault(each.trials[0].params[ARM], each)
        sizes = sorted(best, key=lambda name: (self.flops[name], -(best[name].mean or 0)))
        law = PowerLaw.fit({self.flops[name]: best[name].values for name in sizes})  # Of equal budgets, the best.
        loss, (low, high) = law(self.target), law.interval(self.target)
        record = {
            "version": VERSION,
            "metric": self.sweep.metric,
            "sizes": {name: {"flops": self.flops[name], "values": best[name].values} for name in sizes},
            "law": {"floor": law.floor, "scale": law.scale, "exponent": law.exponent, "unit": law.unit},
            "prediction": {"flops": self.target, "value": loss, "interval": [low, high], "confidence": CONFIDENCE},
        }
        write_atomically(result.folder / "ladder.json", json.dumps(record, indent=1).encode())
        write_atomically(result.folder / "ladder.png", picture(law, self.target, self.sweep.metric))
        config = self._predicted({key: best[sizes[-1]].trials[0].params[key] for key in self.sweep.space})
        config = self.sweep.housed(config, result.folder / "predicted")
        write_atomically(result.folder / "predicted.toml", toml_without_secrets(config).encode())
        return (
            f"{self.sweep.metric} = {law.floor:.4g} + {law.scale:.4g} x (FLOPs / {law.unit:.3g})^-{law.exponent:.3g}\n"
            f"Predicted at {self.target:.3g} FLOPs, {self.target / law.unit:.3g} times the largest size: {loss:.4f} "
            f"({CONFIDENCE:.0%} interval {low:.4f} to {high:.4f})"
        )


def picture(law: PowerLaw, target: float, metric: str, measured: float | None = None) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="FLOPs", ylabel=metric, xscale="log")
    flops = np.geomspace(min(*law.losses, target), max(*law.losses, target))
    lows, highs = np.array([law.interval(each) for each in flops]).T
    axes.fill_between(flops, lows, highs, alpha=0.2, linewidth=0)
    axes.plot(flops, [law(each) for each in flops], label=f"fit, with its {CONFIDENCE:.0%} interval")
    runs = [(size, loss) for size, losses in law.losses.items() for loss in losses]
    axes.plot(*zip(*runs, strict=True), "o", color="C0", label="ladder")
    axes.plot([target], [law(target)], "o", color="C1", fillstyle="none", markersize=9, label="predicted")
    if measured is not None:
        axes.plot([target], [measured], "x", color="black", label="measured afterwards")
    axes.legend()
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()
