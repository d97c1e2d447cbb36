import pytest

from tests.tiny import tiny_config, tiny_file
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.tools import dry_run
from torchtitan_like.tools.plan import Planner, plan_job

SPECS = {"job.imports": ["tests.specs", "tests.tools.odd_specs"]}
ON_GPUS = {"training.device": "auto", "training.mixed_precision_param": "auto", "training.seq_len": 128}
EXPERTS = {"model.name": "qwen3", "model.flavor": "tiny_moe"}
SCHEDULE = "parallelism.pipeline_parallel_schedule"


def config_of(folder, layout, settings):
    layout = parse_layout(layout)
    batch = {"training.global_batch_size": 8 * layout.dp_shard * layout.dp_replicate}
    return tiny_config(folder, SPECS | ON_GPUS | batch | layout.overrides() | settings), layout.world_size


@pytest.fixture
def run(cli, monkeypatch):
    def run(size, *arguments):
        monkeypatch.setenv("COMM_MODE", "fake_backend")
        monkeypatch.setenv("NGPU", str(size))
        return cli("train", "--from-environment", *arguments)

    return run


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("dp_shard=2,tp=2,cp=2", {"data.document_masking": True, "activation_checkpoint.mode": "selective"}),
        ("dp_shard=24,ep=2", EXPERTS | {"model.args.expert_dim": 256}),  # FSDP pads 4 experts to 12.
        ("dp_shard=2", {"training.enable_cpu_offload": True, "model.args.dim": 512, "training.global_batch_size": 2}),
        ("dp_shard=2,pp=2", {"model.name": "described", "training.local_batch_size": 1}),
    ],
)
def test_the_plan_agrees_with_the_trainers_own_step(tmp_path, layout, settings):
    config, size = config_of(tmp_path, layout, settings)
    planned = Planner(config, size, "h100").as_configured()
    stepped = dry_run.dry_run(plan_job(config, size), planned.fullest_stage * size // planned.layout.pp)
    assert planned.memory[:3] == pytest.approx(stepped[:3], rel=0.01)
    assert planned.memory.total == pytest.approx(stepped.total, rel=0.1)


@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B"])
def test_leaving_out_a_pipelines_later_microbatches_keeps_its_peak(tmp_path, monkeypatch, capsys, schedule):
    config, size = config_of(tmp_path, "pp=2", {SCHEDULE: schedule, "training.local_batch_size": 1})
    short = dry_run.dry_run(plan_job(config, size))
    assert "4 of the pipeline's 8" in capsys.readouterr().err
    monkeypatch.setattr(dry_run, "_shorten_pipeline", lambda *_: 0)
    assert short.total == pytest.approx(dry_run.dry_run(plan_job(config, size)).total, rel=0.02)


def test_one_process_stands_for_512_and_needs_no_data_and_writes_nothing(run, tmp_path):
    groups = {"optimizer.groups": [{"pattern": "output.*", "lr": 0.1}, {"pattern": "tok_*", "lr": 0.2}]}
    settings = {"training.dataset_path": "absent", "training.global_batch_size": 512, **groups}
    status, printed, _ = run(512, tiny_file(tmp_path, settings), "--parallelism.pipeline_parallel_degree", 2)
    assert status == 0 and "of 512 (dp_shard=256,pp=2)" in printed
    assert printed.splitlines()[1].split()[1:] == ["dry", "run", "plan"] and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["stock_torch", "loops"])
def test_a_spec_that_the_plan_cannot_follow_is_stepped_without_one(run, tmp_path, name):
    status, printed, _ = run(2, tiny_file(tmp_path, SPECS), "--model.name", name)
    assert status == 0 and printed.splitlines()[1].split()[1:] == ["dry", "run"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--parallelism.tensor_parallel_degree", 4], 2, "Nearest layouts for 4 processes"),
        (["--parallelism.pipeline_parallel_degree", 2, "--optimizer.groups", '[{pattern="x"}]'], 2, "matches no"),
        (["--model.name", "reads_values"], 1, "odd_specs.py, line"),
        (["--model.name", "stock_ddp"], 1, "DistributedDataParallel"),
    ],
)
def test_a_dry_run_that_cannot_pass_says_why(run, tmp_path, flags, status, message):
    found, printed, error = run(4, tiny_file(tmp_path, SPECS), *flags)
    assert (found, printed) == (status, "") and message in error
