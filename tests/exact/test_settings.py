"""What `training.exact` refuses, and what it says of a resume."""

import pytest
import torch

from tests.exact.runs import AWKWARD, BFLOAT16, EXACT, train_all
from tests.plugins.runs import StopAfter
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer, engine, load_config
from torchtitan_like.config.torchtitan import refuse_lacking
from torchtitan_like.errors import ConfigError
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime import device, world
from torchtitan_like.runtime.device import repeatable
from torchtitan_like.step import exact


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.name": "stock_ddp"}, "stock_ddp's own parallelize_fn"),
        ({"plugins.float8.emulate": True}, "plugins.float8"),
        (
            {"parallelism.pipeline_parallel_microbatch_size": 1},
            "microbatch_size = 1, but training.exact takes units of 4",
        ),
        ({"compile.autotune": True}, "compile.autotune, which picks kernels by timing"),
        ({"training.exact": False, "faults.audit_every": 5}, "audit_every.*needs training.exact"),
        ({"model.name": "counting"}, "changes seen as it runs"),
        ({"model.name": "reentrant"}, "one gradient of head.*use_reentrant=False"),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")  # From the probes, which take no gradient.
def test_what_cannot_be_exact_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        Trainer(tiny_config(tmp_path, EXACT | settings)).train()


def _refusals(configs):
    messages = []
    for config in configs:
        try:
            train_all([(config, 1)])
        except ConfigError as error:
            messages.append(str(error))
    return messages


def test_what_only_ranks_would_change_is_refused_on_them(tmp_path):
    loader = tiny_config(tmp_path, EXACT | {"model.name": "rank_stream"}, "loader")
    assert all("layout_independent" in message for (message,) in run_ranks(2, _refusals, [loader]))
    stages = EXACT | BFLOAT16 | {"model.name": "wideresidual", "parallelism.pipeline_parallel_degree": 2}
    with pytest.raises(
        ConfigError, match=r"hidden state is torch\.float32, and a pipeline sends it as torch\.bfloat16"
    ):
        run_ranks(2, train_all, [(tiny_config(tmp_path, stages), 1)])


def _on_unlike_hosts(configs):
    first = world.rank() == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "WIDE", 32)
        patch.setattr(device, "bfloat16_instructions", lambda: ["amx_bf16"] if first else [])
        patch.setattr(exact, "device_name", lambda _: "new" if first else "old")
        return _refusals(configs)


def test_ranks_that_would_compute_otherwise_are_refused(tmp_path):
    cases = {"auto": {"training.mixed_precision_param": "auto"}, "exact": EXACT}
    configs = [tiny_config(tmp_path, settings, name) for name, settings in cases.items()]
    for precision, bits in run_ranks(2, _on_unlike_hosts, configs):
        assert "bfloat16 on some ranks" in precision and "these differ in the device;" in bits


def test_compiling_and_the_unit_do_not_follow_the_launch(tmp_path, monkeypatch):
    long = {"training.seq_len": 512, "training.local_batch_size": 8}
    config = tiny_config(tmp_path, EXACT | long | {"training.steps": 2 * 10**5, "training.global_batch_size": 8})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    runs = [engine.resolve(config, ranks, runs_model=False).config for ranks in (1, 64)]
    assert [(run.compile.enable, run.training.local_batch_size) for run in runs] == [(True, 2)] * 2


def test_a_resume_says_when_the_bits_will_differ(tmp_path, capfd):
    for step, changes in enumerate([{}, {"activation_checkpoint.mode": "full"}, {"training.local_batch_size": 1}], 1):
        assert "bits" not in capfd.readouterr().err
        Trainer(tiny_config(tmp_path, AWKWARD | {"training.steps": 3} | changes), [StopAfter(step)]).train()
    said = capfd.readouterr().err
    assert "bits will differ" in said and "training.local_batch_size gives from 2 to 1" in said


def test_every_run_logs_a_fingerprint_that_a_double_holds(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = tiny_config(tmp_path, {"metrics.enable_tensorboard": True})
    Trainer(config).train()
    prints = logged(config, "fingerprint")
    assert len(set(prints)) == 3 and all(float(each) == each for each in prints)
    events = EventAccumulator(str(tmp_path / "run" / "tb")).Reload().Tensors("fingerprint/text_summary")
    assert [int(event.tensor_proto.string_val[0]) for event in events] == prints


@pytest.mark.parametrize("key", ["debug.deterministic", "training.deterministic"])
def test_torchtitans_deterministic_keys_ask_for_it(key):
    refuse_lacking(config := load_config({}, [f"--{key}"]))
    assert config.training.exact and not load_config({}, {key: False}).training.exact
    with pytest.raises(ConfigError, match="deterministic_warn_only"):
        refuse_lacking(load_config({}, {key: True, "debug.deterministic_warn_only": True}))


def test_a_gpu_gets_deterministic_kernels_for_as_long_as_the_run(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with repeatable(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_notice_of_idle_ranks_names_the_settings_that_end_it(tmp_path, cli):
    settings = {"training.exact": True, "training.steps": 1, "training.local_batch_size": 4}
    status, _, err = cli("train", tiny_file(tmp_path, settings | {"training.global_batch_size": 4}), "--nproc", 2)
    assert status == 0 and "training.global_batch_size a multiple of 8, or lower training.local_batch_size" in err
