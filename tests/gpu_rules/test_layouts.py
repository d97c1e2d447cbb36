"""Four ranks take a GPU's choices: NCCL's rules, a step's budget, and the same run as one CPU process's.

The suite has each schedule and each pair of axes once. With ALL_PAIRS=1, every schedule meets every other axis.
"""

import itertools
import os
import typing
from collections import Counter

import pytest

from tests.families import DEEPSEEK
from tests.gpu_rules.stand_in import as_on_a_gpu
from tests.gpu_rules.traffic import Call, SecondStep, Traffic, nccl_faults
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.config.parallelism import Parallelism
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.parallel import fsdp
from torchtitan_like.parallel.pipeline_rules import is_v_shaped
from torchtitan_like.runtime.layouts import parse_layout

SCHEDULE = "parallelism.pipeline_parallel_schedule"
SCHEDULES = typing.get_args(Parallelism.model_fields["pipeline_parallel_schedule"].annotation)
BASE = {"training.global_batch_size": 8, "training.local_batch_size": 2, "metrics.log_freq": 9}
BASE |= {"optimizer.name": "SGD", "optimizer.lr": 0.5, "checkpoint.enable": False, "model.args.vocab_size": 264}
BASE |= {"data.num_workers": 0}
MODELS = {
    "dense": {},
    "tied": {"model.args.tie_embeddings": True},
    "experts": DEEPSEEK | {"model.args.head_dim": 8, "model.args.v_head_dim": 8},
}
SELECTIVE = {"activation_checkpoint.mode": "selective"}
OTHERS = ("tp=2", "dp_replicate=2", "cp=2", "dp_shard=2,ep=2", "dp_shard=2", "tp=2,ep=2")


def pipeline_case(schedule, other):
    model = "experts" if "ep=" in other else "dense" if is_v_shaped(schedule) else "tied"
    return f"pp=2,{other}", model, {SCHEDULE: schedule, "parallelism.pipeline_parallel_microbatch_size": 1}


PAIRS = itertools.product(SCHEDULES, OTHERS) if os.environ.get("ALL_PAIRS") else zip(SCHEDULES, OTHERS, strict=True)
CASES = {f"{schedule} {other}": pipeline_case(schedule, other) for schedule, other in PAIRS}
CASES |= {
    "hsdp": ("dp_replicate=2,dp_shard=2", "dense", {"training.local_batch_size": 1}),
    "fsdp tp": ("dp_shard=2,tp=2", "dense", {}),
    "fsdp cp ep": ("dp_shard=2,cp=2,ep=2", "experts", SELECTIVE | {"training.local_batch_size": 4}),
    "cp tp": ("cp=2,tp=2", "dense", {"training.local_batch_size": 8}),
    "replicas tp": ("dp_replicate=2,tp=2", "dense", {}),
    "replicas cp ep, as on torch 2.11": ("dp_replicate=2,cp=2,ep=2", "experts", {"training.local_batch_size": 4}),
}


def trace_all(configs):
    traces = {}
    for name, config in configs.items():
        with as_on_a_gpu(compiles=False), pytest.MonkeyPatch.context() as patch:
            if "2.11" in name:
                patch.setattr(fsdp, "shards_on_two_meshes", lambda: False)
            (traffic := Traffic()).train(config, [step := SecondStep(traffic)])
        traces[name] = traffic.calls, *step.found()
    return traces


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each case: its config, the one process's, and each rank's calls, those of a step, and that step's reads."""
    folder, alone, split = tmp_path_factory.mktemp("layouts"), {}, {}
    for model, settings in MODELS.items():
        alone[model] = tiny_config(folder, BASE | settings, model)
        Trainer(alone[model]).train()
    for number, (name, (layout, model, own)) in enumerate(CASES.items()):
        settings = BASE | MODELS[model] | own | parse_layout(layout).overrides()
        split[name] = tiny_config(folder, settings | {"training.mixed_precision_param": "bfloat16"}, str(number))
    traces = run_ranks(4, trace_all, split, timeout=3600)
    return {name: (split[name], alone[CASES[name][1]], [of_rank[name] for of_rank in traces]) for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_a_gpus_choices_give_the_same_run_and_keep_nccls_rules(runs, name):
    config, alone, ranks = runs[name]
    assert list(nccl_faults([calls for calls, _, _ in ranks])) == []
    assert logged(config, "loss") == pytest.approx(logged(alone, "loss"), rel=2e-3)
    assert logged(config, "grad_norm") == pytest.approx(logged(alone, "grad_norm"), rel=2e-2)


@pytest.mark.parametrize("name", CASES)
def test_a_step_waits_for_the_device_once_and_once_more_for_each_exchange_of_tokens(runs, name):
    for _, step, reads in runs[name][2]:
        assert reads == 1 + sum((call.kind, call.dtype) == ("all_to_all", "int64") for call in step)
        of_all = [call for call in step if call.axis == "default_pg" and not call.by_fsdp]
        assert len(of_all) <= 5  # The counts, the loss, the norm, signals, and which weights were used.


def tally(calls, **wanted):
    """(calls, elements) by kind and type."""
    chosen = [call for call in calls if all(getattr(call, key) == value for key, value in wanted.items())]
    counts, elements = Counter(), Counter()
    for call in chosen:
        counts[call.kind, call.dtype] += 1
        elements[call.kind, call.dtype] += call.elements
    return {key: (counts[key], elements[key]) for key in counts}


DIM, SEQ, LAYERS = 32, 16, 2
BLOCK, EMBEDDING = 2 * DIM * DIM + 2 * DIM * 16 + 3 * DIM * 48 + 2 * DIM, 264 * DIM
WEIGHTS = LAYERS * BLOCK + 2 * EMBEDDING + DIM


def test_fsdp_gathers_in_bfloat16_and_replicas_meet_once_a_step(runs):
    step, passes, groups = runs["hsdp"][2][0][1], 2, LAYERS + 2
    assert tally(step, axis="fsdp") == {  # The last block and the ends stay gathered for the backward pass.
        ("all_gather", "bfloat16"): (passes * (groups + 1), passes * (WEIGHTS + BLOCK)),
        ("reduce_scatter", "float32"): (passes * groups, passes * WEIGHTS),
    }
    assert tally(step, axis="dp_replicate") == {("all_reduce", "float32"): (groups, WEIGHTS // 2)}
    order = [call.elements for call in step if call.by_fsdp][: 2 * groups + 1]
    assert order[3:6] == [EMBEDDING, BLOCK, EMBEDDING] or order[3:6] == [EMBEDDING, EMBEDDING, BLOCK]  # The head's.


@pytest.mark.parametrize("name", ["fsdp tp", "replicas tp"])
def test_tensor_parallel_sends_the_hidden_state_in_bfloat16(runs, name):
    passes, tokens, found = 2, 2 * SEQ, tally(runs[name][2][0][1], axis="tp")
    edges = passes * (4 * LAYERS + 1)  # Two regions a block, each way, and the head.
    assert found["all_gather", "bfloat16"] == found["reduce_scatter", "bfloat16"] == (edges, edges * tokens * DIM)
    assert ("all_gather", "float32") not in found and ("reduce_scatter", "float32") not in found
    gains = (2 * LAYERS + 1) * DIM * passes
    small = sum(found.get(("all_reduce", dtype), (0, 0))[1] for dtype in ("bfloat16", "float32"))
    assert small <= passes * tokens * (2 * DIM + 3) + gains  # The embedding each way, and three numbers a token.


def test_context_parallel_gathers_only_keys_and_values_or_their_latents(runs):
    def of_attention(name):
        found = tally(runs[name][2][0][1], by_fsdp=False, axis="fsdp")
        return found["all_gather", "bfloat16"], found["reduce_scatter", "bfloat16"]

    assert of_attention("cp tp") == ((LAYERS, LAYERS * 8 * SEQ * 2 * 8),) * 2
    assert of_attention("replicas cp ep, as on torch 2.11") == ((3, 3 * 4 * SEQ * (12 + 8)),) * 2


def test_experts_exchange_tokens_twice_each_way_even_when_recomputed_and_the_next_gather_goes_first(runs):
    ranks, layers, top_k = runs["fsdp cp ep"][2], 2, 3
    rows = 4 * SEQ // 2 * top_k
    found = [tally(step, kind="all_to_all") for _, step, _ in ranks]
    assert {(each["all_to_all", "int64"][0], each["all_to_all", "bfloat16"][0]) for each in found} == {
        (2, 16)
    }  # In halves.
    assert sum(each["all_to_all", "bfloat16"][1] for each in found) == len(ranks) * 4 * layers * rows * DIM
    kinds = [call.kind for call in ranks[0][1] if call.by_fsdp or call.dtype == "int64"]
    assert kinds[: kinds.index("all_to_all")].count("all_gather") == 1 + 1 + 2 * layers  # The root and all blocks.


def test_a_pipeline_sends_each_microbatch_once_each_way_in_bfloat16(runs):
    sends = [call for call in runs["1F1B dp_replicate=2"][2][0][1] if call.kind == "send"]
    assert tally(sends) == {("send", "bfloat16"): (4, 4 * SEQ * DIM), ("send", "float32"): (1, EMBEDDING)}


def call(kind, group="a", **others):
    return Call(kind, group, (group, 0, 1), "float32", 1, **others)


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ([call("send", peer=1, batch=0)], [call("recv", peer=0, batch=0)], "first uses the group"),
        ([call("broadcast"), call("broadcast", "b")], [call("broadcast", "b"), call("broadcast")], "waits for ever"),
        ([call("send", peer=1), call("recv", peer=1)], [call("send", peer=0), call("recv", peer=0)], "waits for ever"),
        ([call("broadcast"), call("send", peer=1)], [call("broadcast"), call("recv", peer=0, batch=1)], "waits for"),
    ],
)
def test_the_rules_catch_what_gloo_allows(first, second, fault):
    assert fault in next(nccl_faults([first, second]))
