import json

import pytest
import torch
from torch.profiler import profile

from tests.tiny import logged, tiny_config
from torchtitan_like.metrics.memory import allocated_at_peak
from torchtitan_like.trainer import Trainer

PROFILING = {"enable_profiling": True, "enable_memory_snapshot": True, "profile_freq": 3, "profiler_active": 2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_profiling_writes_traces_and_snapshots_and_leaves_the_run_alone(tmp_path, device):
    settings = {"training.steps": 7, "training.device": device}  # The run ends in a warmup.
    plain, profiled = (
        tiny_config(tmp_path, settings, "plain"),
        tiny_config(tmp_path, settings | {"profiling": PROFILING}),
    )
    Trainer(plain).train()
    (trainer := Trainer(profiled)).train()
    assert logged(profiled) == pytest.approx(logged(plain), rel=1e-6) and min(logged(profiled, "compute_seconds")) > 0

    traces = sorted((tmp_path / "run/profile_traces").glob("*/rank0_trace.json"))
    assert [path.parent.name for path in traces] == ["iteration_3", "iteration_6"]
    names = [e["name"] for e in json.loads(traces[1].read_text())["traceEvents"] if e.get("cat") == "user_annotation"]
    assert names.count("compute") == names.count("optimizer") == 2

    path = tmp_path / "run/memory_snapshot/iteration_6/rank0_memory_snapshot.json"
    snapshot = json.loads(path.read_text())
    assert snapshot["weight_bytes"] == 4 * sum(parameter.numel() for parameter in trainer.blueprint.parameters())
    assert snapshot["optimizer_bytes"] == pytest.approx(2 * snapshot["weight_bytes"], rel=0.01)
    assert snapshot["step_peak_bytes"] > snapshot["weight_bytes"]  # At least the gradients.
    assert path.with_suffix(".pickle").exists() == (device == "cuda")


def test_a_snapshot_lists_what_was_live_at_the_peak(tmp_path):
    with profile(profile_memory=True, acc_events=True) as profiler:
        torch.rand(500)
        kept = torch.ones(1000)
        torch.cat([kept, kept])
        torch.zeros(100)
    profiler.export_chrome_trace(str(path := tmp_path / "trace.json"))
    assert allocated_at_peak(json.loads(path.read_text())["traceEvents"], "cpu") == {
        "aten::ones": 4000,
        "aten::cat": 8000,
    }
