import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_like import ConfigError, JobConfig, load_config
from torchtitan_like.config import config_from_dict, shipped_configs, to_toml
from torchtitan_like.config.keys import all_keys

KEYS = [key for key, _ in all_keys(JobConfig)]
CLEAN = '[job]\ndescription = "café"\n\n[training]\nsteps = 10000\n[optimizer]\nname = "AdamW"\nlr = 1.0\n'


def load_bytes(tmp_path, data):
    (tmp_path / "my config.toml").write_bytes(data)
    return load_config(tmp_path / "my config.toml")


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--training.seq_len 64", "training.seq_len", 64),
        ("--training.seq-len=64", "training.seq_len", 64),
        ("--lr-scheduler.warmup-steps 1e3", "lr_scheduler.warmup_steps", 1000),
        ("--optimizer.lr .5", "optimizer.lr", 0.5),
        ("--optimizer.name sgd", "optimizer.name", "SGD"),
        ("--data.document_masking", "data.document_masking", True),
        ("--data.shuffle False --training.seed 1", "data.shuffle", False),
        ("--data.no-shuffle", "data.shuffle", False),
        ("--compile.enable", "compile.enable", True),
        ("--job.description 007", "job.description", "007"),
        ("--model.flavor 8B", "model.flavor", "8B"),
        ("--job.imports a,b/c.py", "job.imports", ["a", "b/c.py"]),
        ("--parallelism.data_parallel_shard_degree -1", "parallelism.data_parallel_shard_degree", -1),
        (
            "--model.args.n-layers 3 --model.args.no-tie_embeddings",
            "model.args",
            {"n_layers": 3, "tie_embeddings": False},
        ),
        ("--training.global_batch_size none", "training.global_batch_size", None),
        ("--training.dataset_path x.txt", "training.dataset", None),
    ],
)
def test_overrides_mean_what_they_say(cli, flags, key, value):
    status, out, _ = cli("config", "debug", *flags.split())
    section, name = key.split(".")
    assert (status, tomllib.loads(out)[section].get(name)) == (0, value)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--training.stepz 5", ["training.stepz", "did you mean training.steps?"]),
        ("--training.lr 5", ["did you mean optimizer.lr?"]),
        ("--seq_len 5", ["did you mean --training.seq_len?"]),
        ("--training.steps many", ["training.steps = 'many'", "expected int"]),
        ("--training.steps 2.5", ["training.steps", "expected int"]),
        ("--training.steps true", ["training.steps", "expected int"]),
        ("--training.steps 0", ["training.steps = 0", "greater than 0"]),
        ("--training.steps", ["--training.steps needs a value"]),
        ("--optimizer.lr nan", ["optimizer.lr", "finite"]),
        ("--activation_checkpoint.mode ful", ["did you mean full?"]),
        ("--training.steps 5 --training.tokens 5", ["keep one"]),
    ],
)
def test_a_bad_override_exits_2_with_one_line_that_names_the_key(cli, flags, words):
    status, out, err = cli("config", "debug", *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert all(word in err for word in words), err


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("10000", "1e4").replace("1.0", "1").replace("AdamW", "adamw").rstrip().encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_config(tmp_path, data):
    assert load_bytes(tmp_path, data) == load_bytes(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("cp1252"), "line 2: not UTF-8"),
        (b'[job]\ndump_folder = "C:\\Users\\x"', "line 2.*single quotes"),
        ("[job]\ndescription = \u201chi\u201d".encode(), "line 2.*straight quotes"),
        (b"[trainig]\nsteps = 1", "did you mean training.steps"),
        (b"steps = 1", "did you mean .*steps"),
        (b"training = 1", "training = 1"),
        (b"[plugins]\na = " + b"[" * 40 + b"]" * 40, "more than 32 deep"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(ConfigError, match=message):
        load_bytes(tmp_path, data)


def test_a_home_folder_expands(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert load_config("debug", {"job.dump_folder": "~/runs"}).job.dump_folder == "/home/someone/runs"


@pytest.mark.parametrize("name", shipped_configs())
def test_a_printed_config_reads_back_the_same(name):
    config = load_config(name)
    assert to_toml(config_from_dict(tomllib.loads(to_toml(config)))) == to_toml(config)


def test_tokens_round_up_to_whole_steps_across_a_batch_size_ramp():
    ramp = [{"step": 3, "global_batch_size": 10}]
    overrides = {"training.seq_len": 10, "training.global_batch_size": 2, "training.batch_size_schedule": ramp}
    for tokens, steps in [(1, 1), (40, 2), (41, 3), (240, 4), (241, 5)]:
        training = load_config("debug", overrides | {"training.tokens": tokens}).training
        training.fill_in(data_ranks=1)
        assert training.steps == steps


def test_help_lists_every_key_with_a_meaning_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchtitan_like", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [key for key in KEYS if f"--{key} " not in done.stdout] == []
    assert [key for key, field in all_keys(JobConfig) if not field.description] == []
    assert "| torch\n" not in done.stderr.replace("  ", "").replace("|torch", "| torch")


flags = st.builds(
    "--{}{}".format, st.sampled_from(KEYS).map(lambda key: key.replace("N", "0")), st.sampled_from(["", ".0", ".x"])
)
values = st.text(max_size=12) | st.text("[]{}=,.\"'e-0129 \n", max_size=12)


@given(st.lists(st.tuples(flags, values) | st.tuples(values), max_size=3))
def test_any_command_line_gives_a_config_or_a_clear_error(groups):
    try:
        config = load_config("debug", [argument for group in groups for argument in group])
    except ConfigError as error:
        assert 0 < len(str(error)) < 1000
    else:
        assert tomllib.loads(to_toml(config))["training"]["seq_len"] == config.training.seq_len
