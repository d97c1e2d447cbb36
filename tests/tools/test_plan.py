import itertools
import json

import pytest
import torch

from scripts import compare_memory, compare_speed
from tests.tiny import tiny_config, tiny_file
from torchtitan_like import ConfigError, load_config
from torchtitan_like.runtime.layouts import Layout, resolve_layout
from torchtitan_like.tools.plan import Planner
from torchtitan_like.tools.plan.fake import LiveTensors
from torchtitan_like.tools.plan.speed import Efficiency

SPECS = {"job.imports": ["tests.specs", "tests.tools.odd_specs"]}
GPU = """
[Small]
memory_gib = {}
bf16_tflops = 1
memory_gb_per_s = 100
link_gb_per_s = 10
network_gb_per_s = 1
"""


def test_live_tensors_count_each_storage_once_while_it_lives():
    with LiveTensors() as live:
        first = torch.ones(1000)
        view, second = first[:10], first.double()
        del first, second
        assert (live.total, live.peak) == (4000, 12_000)
        view.untyped_storage().resize_(0)
        assert live.total == 0


def test_memory_is_within_a_tenth_of_real_runs(tmp_path):
    """scripts/compare_memory.py runs all of the cases."""
    layouts = {"dp_shard=1": "full", "tp=2,pp=2": "none", "dp_shard=4": "selective"}
    cases = [case[:2] for case in compare_memory.CASES]
    results = compare_memory.compare(str(tmp_path), [cases.index(case) for case in layouts.items()])
    assert len(results) == len(layouts)
    for measured, planned in results.values():
        assert planned == pytest.approx(measured, rel=0.1)


def test_the_speed_is_near_that_of_published_runs_which_took_no_part_in_the_fit():
    """docs/scaling.md gives 26% as the largest error."""
    held_out = [run for run in compare_speed.RUNS if not run.fitted]
    estimates = [compare_speed.estimate(compare_speed.planner_of(run), Efficiency()) for run in held_out]
    assert len(held_out) == 6 and estimates == pytest.approx([run.published for run in held_out], rel=0.27)


def test_the_plan_lists_the_layouts_that_the_arithmetic_allows_with_overrides_that_select_them(tmp_path):
    """The model has 2 KV heads and 2 experts. Its 2 layers, 16 tokens and 4 samples allow any other degree."""
    model = {"model.name": "qwen3", "model.flavor": "tiny_moe", "model.args.n_experts": 2}
    expected = [
        Layout(replicas, shards, cp, tp, pp, ep)
        for replicas, shards, cp, tp, pp, ep in itertools.product([1, 2, 4], repeat=6)
        if replicas * shards * cp * tp * pp == 4 and tp <= 2 and ep <= min(2, shards * cp * tp)
    ]
    entries = Planner(tiny_config(tmp_path, model), 4, "h100").rank()
    assert sorted(entry.layout for entry in entries) == expected
    for entry in entries:
        assert resolve_layout(tiny_config(tmp_path, model | entry.overrides).parallelism, 4) == entry.layout


def test_a_users_gpu_decides_what_fits_and_the_best_comes_first(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTITAN_LIKE_GPUS", str(table := tmp_path / "gpus.toml"))
    command = ["plan", tiny_file(tmp_path, {"training.global_batch_size": None}), "--gpus", 2, "--gpu", "small"]

    def plan(size, *more):
        table.write_text(GPU.format(size / 0.9 / 2**30))
        status, printed, _ = cli(*command, *more)
        assert status == 0
        return printed

    roomy = json.loads(plan(2**30, "--json"))
    rates = [entry["tokens_per_second"] for entry in roomy]
    assert all(entry["fits"] for entry in roomy) and rates == sorted(rates, reverse=True)
    assert {entry["overrides"]["training.global_batch_size"] for entry in roomy} == {8}  # Whatever the layout.
    replicated = next(entry for entry in roomy if entry["layout"] == "dp_replicate=2")
    parameters = 2 * 257 * 32 + 32 + 2 * (32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 2 * 32)
    assert [replicated["memory"][part] / parameters for part in ("weights", "gradients", "optimizer")] == [4, 4, 8]
    assert replicated["memory_bytes"] == sum(replicated["memory"].values())

    limit = 16 * parameters
    tight = json.loads(plan(limit, "--json"))
    fits = [entry["fits"] for entry in tight]
    assert fits == [entry["memory_bytes"] <= limit for entry in tight] == sorted(fits, reverse=True)
    assert fits[0] and not fits[-1]
    text = plan(limit)
    assert "estimates" in text
    assert text.splitlines()[-1] == " ".join(f"--{key} {value}" for key, value in tight[0]["overrides"].items())
    assert "Use more GPUs" in plan(1000)


def test_settings_on_the_command_line_are_kept(cli, tmp_path):
    flags = "--parallelism.tensor-parallel-degree 2 --activation_checkpoint.mode full --training.batch_size 1"
    entries = json.loads(cli("plan", tiny_file(tmp_path), "--gpus", 4, "--json", *flags.split())[1])
    keys = "parallelism.tensor_parallel_degree", "activation_checkpoint.mode", "training.local_batch_size"
    assert len(entries) > 1 and {tuple(map(entry["overrides"].get, keys)) for entry in entries} == {(2, "full", 1)}


def test_a_model_without_a_sharding_gets_data_parallel_layouts_only(tmp_path):
    entries = Planner(tiny_config(tmp_path, SPECS | {"model.name": "plain"}), 2, "h100").rank()
    assert {str(entry.layout) for entry in entries} == {"dp_shard=2", "dp_replicate=2"}


def test_float8_rules_out_the_tensor_degrees_that_it_cannot_run(tmp_path):
    config = tiny_config(tmp_path, {"plugins.float8": {}})  # Half of 48 features is no multiple of 16.
    assert {entry.layout.tp for entry in Planner(config, 2, "h100").rank()} == {1}
    with pytest.raises(ConfigError, match="no float8_tflops"):
        Planner(config, 2, "a100")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--gpus 0", 2, "--gpus"),
        ("--gpus 1000000", 2, "the limit for a plan"),
        ("--gpus 2 --gpu h1000", 2, "did you mean h100"),
        ("--gpus 4 --parallelism.tensor_parallel_degree 4", 2, "does not divide the model's n_kv_heads"),
        ("--gpus 2 --model.name scalar", 2, "FSDP cannot shard"),
        ("--gpus 1 --model.name reads_values", 1, "odd_specs.py, line"),
        ("--gpus 1 --model.name loops", 1, "loops over the rows or tokens"),
        ("--gpus 1 --model.name stock_ddp", 0, "takes the defaults for this spec's parallelize_fn"),
    ],
)
def test_what_cannot_be_planned_is_named(cli, tmp_path, flags, status, message):
    found, _, error = cli("plan", tiny_file(tmp_path, SPECS), *flags.split())
    assert found == status and message in error


@pytest.mark.parametrize(
    ("name", "gpus", "parameters", "block_inputs"),
    [  # The published sizes. A microbatch's block inputs are layers x rows x tokens x width, over the tensor degree.
        ("llama3_8b", 8, 8.03e9, 32 * 1 * 8192 * 4096),
        ("llama3_70b", 256, 70.6e9, 80 * 1 * 8192 * 8192 / 4),
        ("llama3_405b", 512, 405.9e9, 126 * 4 * 8192 * 16384 / 8),
        ("deepseek_v3_671b", 1024, 671e9, 61 * 4 * 4096 * 7168),
    ],
)
def test_the_big_configs_need_what_their_published_sizes_imply_and_fit(name, gpus, parameters, block_inputs):
    memory = Planner(load_config(name), gpus, "h100").as_configured().memory
    state = memory.weights, memory.gradients, memory.optimizer
    assert state == pytest.approx([size * parameters / gpus for size in (4, 4, 8)], rel=0.05)
    assert memory.activations > 2 * block_inputs  # Even full recomputation keeps those, in bfloat16.
    assert memory.total < 80 * 2**30


def test_a_job_that_fits_no_other_way_offloads_the_inputs_of_its_blocks():
    settings = {"training.seq_len": 196_608, "training.global_batch_size": 8}
    planner = Planner(load_config("llama3_8b", settings), 8, "h100")
    best = planner.best(planner.job.layout)
    chosen = load_config("llama3_8b", settings | best.overrides)
    assert best.fits and chosen.activation_checkpoint.offload
    chosen.activation_checkpoint.offload = False
    kept = Planner(chosen, 8, "h100").as_configured()
    assert not kept.fits and kept.memory.total - best.memory.total <= 32 * 196_608 * 4096 * 2
