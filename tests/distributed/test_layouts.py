"""The layout never changes the run: initial weights, batches, loss, gradients and weights, against one process."""

import itertools
from dataclasses import replace

import pytest

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.tiny import logged, tiny_config
from torchtitan_like import ConfigError, Trainer, get_train_spec
from torchtitan_like.engine import build_blueprint
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.weight_reuse import may_reuse_weights
from torchtitan_like.runtime.layouts import parse_layout

AXES = ["dp_replicate=2", "dp_shard=2", "tp=2", "cp=2", "pp=2"]
# Nothing divides evenly: 7 samples, 3 layers, 45 features, the byte vocabulary plus one, and masks that differ by
# sample. The norm is above max_norm, so clipping is active.
AWKWARD = {
    "model.name": "uneven",
    "model.args.n_layers": 3,
    "model.args.ffn_dim": 45,
    "model.args.vocab_size": 263,
    "model.args.tie_embeddings": True,
    "data.document_masking": True,
    "training.global_batch_size": 7,
    "training.local_batch_size": 2,
    "training.max_norm": 0.5,
    "training.z_loss": 0.01,
    "training.steps": 2,
}
OUTSIDE = {**SGD, "model.name": "described", "training.steps": 2}
SCHEDULE = "parallelism.pipeline_parallel_schedule"
ZERO_BUBBLE = {SCHEDULE: "InterleavedZeroBubble"}
FULL, SELECTIVE = {"activation_checkpoint.mode": "full"}, {"activation_checkpoint.mode": "selective"}


def with_both_optimizers(layouts):
    optimizers = {"SGD": SGD, "AdamW": {}}
    return {f"{layout} {name}": (layout, AWKWARD | optimizers[name]) for layout in layouts for name in optimizers}


def with_sgd(*cases):
    return {f"{layout} {settings}": (layout, AWKWARD | SGD | settings) for layout, settings in cases}


def test_each_axis_alone_gives_the_run_of_one_process(tmp_path):
    assert_same(check_layouts(tmp_path, with_both_optimizers(AXES), floor=0))


def test_every_pair_of_axes_gives_the_run_of_one_process(tmp_path):
    pairs = [",".join(pair) for pair in itertools.combinations(AXES, 2)]
    assert_same(check_layouts(tmp_path, with_both_optimizers(pairs), floor=0))


def test_a_zero_bubble_schedule_finds_the_weights_that_fsdp_has_freed_after_the_forward_pass(tmp_path):
    freeing = {"parallelism.fsdp_reshard_after_forward": "always", "training.global_batch_size": 16}
    schedules = ("InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")
    untied = {"model.args.tie_embeddings": False}
    cases = with_sgd(*(("dp_shard=2,pp=2", freeing | untied | {SCHEDULE: name}) for name in schedules))
    assert_same(check_layouts(tmp_path, cases, floor=0))


def test_a_zero_bubble_schedule_trains_a_model_that_uses_its_weights_twice(tmp_path):
    twice = {"job.imports": ["tests.model.faulty"], "model.name": "twice", "model.args.n_layers": 4}
    assert_same(check_layouts(tmp_path, {"twice": ("pp=2", twice | SGD | ZERO_BUBBLE | {"training.steps": 2})}))


@pytest.mark.parametrize("name", ["llama3", "qwen3", "qwen3_next", "gpt_oss", "deepseek_v3"])
def test_a_shipped_family_may_put_off_its_weight_gradients(name):
    spec = get_train_spec(name)
    args = replace(next(iter(spec.model_args.values())), vocab_size=64, tie_embeddings=True)
    assert not may_reuse_weights(build_blueprint(spec, args))


def test_a_specs_own_zero_bubble_schedule_is_refused_where_it_would_lose_gradients(tmp_path):
    settings = {"job.imports": ["tests.compat.ported"], "model.name": "own_zero_bubble", "model.args": None}
    config = tiny_config(tmp_path, settings | parse_layout("dp_shard=2,pp=2").overrides())
    with pytest.raises(ConfigError, match="InterleavedZeroBubble loses the gradients of weights that FSDP frees"):
        run_ranks(4, Trainer, config)


def test_hsdp_on_a_mesh_that_is_not_square(tmp_path):
    assert_same(check_layouts(tmp_path, with_both_optimizers(["dp_replicate=2,dp_shard=3"]), floor=0))


def test_fsdp_tensor_and_pipeline_on_eight_ranks(tmp_path):
    layout = "dp_shard=2,tp=2,pp=2"
    cases = with_both_optimizers([layout]) | with_sgd((layout, ZERO_BUBBLE), (layout, SELECTIVE | {SCHEDULE: "GPipe"}))
    assert_same(check_layouts(tmp_path, cases, floor=0))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_data_ranks_and_microbatches_leave_gradients_equal_to_1e_5(tmp_path, size):
    """The one process takes all seven samples at once."""
    cases = {n: (f"dp_shard={size}", AWKWARD | SGD | {"training.local_batch_size": n}) for n in (1, 3)}
    findings = check_layouts(tmp_path, cases, floor=0, alone={"training.local_batch_size": 7})
    assert_same(findings)
    assert all(found.worst["gradients"].size < 1e-5 for found in findings.values())


def test_schedules_recomputation_and_fsdp_options_change_nothing(tmp_path):
    cases = with_sgd(
        *(("pp=2", {SCHEDULE: name}) for name in ("GPipe", "Interleaved1F1B", "InterleavedZeroBubble")),
        ("pp=2", {"parallelism.pipeline_parallel_stage_layers": [3, 0]}),
        (
            "pp=2",
            {"parallelism.pipeline_parallel_stage_layers": [0, 3], "parallelism.pipeline_parallel_microbatch_size": 2},
        ),
        ("pp=2", ZERO_BUBBLE | SELECTIVE),
        ("pp=2", {"training.enable_cpu_offload": True}),
        *((axis, mode) for axis in ("dp_shard=2", "tp=2", "cp=2") for mode in (FULL, SELECTIVE)),
        ("dp_shard=2", SELECTIVE | {"activation_checkpoint.selective_ac_option": 2}),
        *(("dp_shard=2", {"parallelism.fsdp_reshard_after_forward": policy}) for policy in ("always", "never")),
        ("dp_shard=2", {"training.enable_cpu_offload": True}),
    )
    assert_same(check_layouts(tmp_path, cases, floor=0))


def test_three_ranks_along_one_axis(tmp_path):
    shape = {"model.args.n_heads": 6, "model.args.n_kv_heads": 3, "model.args.head_dim": 4, "training.seq_len": 18}
    unmasked = shape | {"data.document_masking": False}
    cases = with_sgd(("tp=3", unmasked), ("cp=3", unmasked), ("pp=3", unmasked))
    assert_same(check_layouts(tmp_path, cases, floor=0))


def test_an_outside_model_splits_by_its_table_and_others_under_fsdp(tmp_path):
    cases = {axis: (axis, OUTSIDE) for axis in AXES}
    cases |= {name: ("dp_shard=2", OUTSIDE | {"model.name": name}) for name in ("plain", "bigram", "stock_ddp")}
    cases["a parallelize_fn that knows no cp"] = ("cp=2", OUTSIDE | {"model.name": "stock_ddp"})
    assert_same(check_layouts(tmp_path, cases))


def test_the_chunked_loss_and_token_weights_hold_in_every_layout(tmp_path):
    long = {**SGD, "training.seq_len": 256, "training.steps": 1, "training.global_batch_size": 10}
    long |= {"training.local_batch_size": 10, "parallelism.pipeline_parallel_microbatch_size": 5}
    cases = {axis: (axis, long | {"model.name": "weighted"}) for axis in AXES}
    cases |= {f"outside {axis}": (axis, long | {"model.name": "described"}) for axis in ("dp_shard=2", "tp=2")}
    cases["zero bubble"] = ("pp=2", long | ZERO_BUBBLE | {"model.name": "weighted"})
    assert_same(check_layouts(tmp_path, cases))


def test_compiled_blocks_compose_with_the_other_axes(tmp_path):
    settings = {"compile.enable": True, "compile.components": ["model"], **FULL, **ZERO_BUBBLE}
    settings |= {"training.enable_cpu_offload": True, "model.args.ffn_dim": 48}  # Offloading brings FSDP in.
    settings |= {"model.args.head_dim": 64, "data.document_masking": False}  # For our attention kernel.
    assert_same(check_layouts(tmp_path, with_sgd(("tp=2,pp=2", settings)), floor=0))


def train_all(configs):
    for config in configs:
        Trainer(config).train()


def runs_in(tmp_path, layouts, settings):
    alone = tiny_config(tmp_path, settings)
    Trainer(alone).train()
    split = [tiny_config(tmp_path, settings | parse_layout(layout).overrides(), layout) for layout in layouts]
    run_ranks(parse_layout(layouts[0]).world_size, train_all, split)
    return alone, split


def test_validation_that_does_not_divide_counts_every_token_once_and_leaves_training_alone(tmp_path):
    (tmp_path / "held.txt").write_text("a held-out text of a length that no batch divides. " * 3)
    settings = {**SGD, "validation.enable": True, "validation.freq": 1, "checkpoint.enable": False}
    settings["validation.dataset_path"] = str(tmp_path / "held.txt")
    alone, split = runs_in(tmp_path, ["dp_shard=2,tp=2", "dp_shard=2,pp=2", "dp_replicate=2,cp=2"], settings)
    assert len(logged(alone, "val_loss")) == 3
    for config, key in itertools.product(split, ("loss", "val_loss", "val_bits_per_byte")):
        assert logged(config, key) == pytest.approx(logged(alone, key), rel=1e-5)


def test_bfloat16_follows_float32_closely_but_not_exactly(tmp_path):
    settings = {**SGD, "checkpoint.enable": False}
    exact = tiny_config(tmp_path, settings, "float32")
    Trainer(exact).train()
    settings["training.mixed_precision_param"] = "bfloat16"
    alone, split = runs_in(tmp_path, ["dp_shard=2,tp=2", "dp_shard=2,pp=2", "tp=2,pp=2"], settings)
    for config in (alone, *split):
        assert logged(config, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=2e-2)
        assert logged(config, "grad_norm") != pytest.approx(logged(exact, "grad_norm"), rel=1e-6)
