"""Files and paths as people have them, through the outermost entry points. Each reader's own tests have the rest."""

import datetime
import os
import shutil
import subprocess
import sys

import pytest
import tomli_w
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.launch.jobs import CHECKOUT
from tests.launch.test_scripts import executable
from tests.tiny import logged, tiny_file
from torchtitan_like import ConfigError, JobConfig, load_config
from torchtitan_like.config import to_toml
from torchtitan_like.config.keys import all_keys
from torchtitan_like.config.overrides import set_key
from torchtitan_like.metrics.gpus import known_gpus
from torchtitan_like.tools.sweep.checks import parse_space
from torchtitan_like.tools.sweep.settings import SweepFile, load_sweep
from torchtitan_like.tools.sweep.space import describe

SWEEP = 'folder = "~/à essai"\ntrials = 10\n[set]\n"job.description" = "é"\n[space]\n"optimizer.lr" = [0.5, 1]\n'
GPUS = (CHECKOUT / "torchtitan_like/metrics/gpus.toml").read_text(encoding="utf-8")


def save_as_on_windows(path, text, encoding):
    path.write_bytes(text.rstrip().replace("\n", "\r\n").encode(encoding))
    return str(path)


def test_the_slurm_template_trains_from_a_windows_config_among_spaces_and_accents(tmp_path):
    checkout, home = tmp_path / "my clôné", tmp_path / "Zoë's home"
    shutil.copytree(CHECKOUT / "scripts", checkout / "scripts")
    for name in ("run_train.sh", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, checkout)
    (checkout / "torchtitan_like").symlink_to(CHECKOUT / "torchtitan_like")
    executable(checkout / "srun", 'shift; exec "$@"')
    text = tiny_file(home / "mes données").read_text(encoding="utf-8").replace(str(home), "~")
    save_as_on_windows(home / "ma config é.toml", text.replace("\nsteps = 3\n", "\nsteps = 2e0\n"), "utf-16")

    variables = {"HOME": str(home), "CONFIG_FILE": "~/ma config é.toml", "PYTHON": sys.executable, "NGPU": "1"}
    variables |= {"MAX_RESTARTS": "0", "PATH": f"{checkout}:{os.environ['PATH']}"}
    command = ["bash", "scripts/train.sbatch", "--job.description", "un été  $HOME *"]
    done = subprocess.run(command, env=os.environ | variables, cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stored = load_config(home / "mes données/run/config.toml")
    assert (stored.job.description, len(logged(stored))) == ("un été  $HOME *", 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_sweep_files_and_gpu_tables_from_windows_read_as_clean_ones(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clean.toml").write_text(SWEEP, encoding="utf-8")
    save_as_on_windows(tmp_path / "my sweep.toml", SWEEP.replace("10", "1e1"), encoding)
    sweep = load_sweep("~/my sweep.toml")
    assert sweep == load_sweep("~/clean.toml") and sweep.folder == str(tmp_path / "à essai")

    clean = known_gpus()
    monkeypatch.setenv("TORCHTITAN_LIKE_GPUS", save_as_on_windows(tmp_path / "gpus.toml", GPUS, encoding))
    assert known_gpus() == clean


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "any.toml"


KEYS = st.sampled_from([key.replace(".N.", ".0.") for key, _ in all_keys(JobConfig)])
SCALARS = st.one_of(
    st.sampled_from([0, 1, -1, 2**63, 1e30, 1e308, 0.5, "", "~", "~nobody/x", datetime.date(2000, 1, 1)]),
    st.booleans(),
    st.floats(),
    st.text(max_size=5),
)
WORDS = st.sampled_from(["low", "high", "step", "log", "choices", "path", "", "."])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(WORDS, SCALARS | st.lists(SCALARS), max_size=3)


def is_clear(error):
    return 0 < len(str(error)) < 1000


@settings(max_examples=150)
@example("training.tokens", 1e30)
@example("model.args", {"cap": [float("inf")]})
@given(KEYS, VALUES)
def test_any_value_in_a_config_file_gives_a_config_or_a_clear_error(scratch, key, value):
    tables = {}
    set_key(tables, key, value)
    scratch.write_text(tomli_w.dumps(tables), encoding="utf-8")
    try:
        config = load_config(scratch)
    except ConfigError as error:
        assert is_clear(error)
    else:
        config.training.fill_in(data_ranks=1)
        scratch.write_text(to_toml(config), encoding="utf-8")
        assert to_toml(load_config(scratch)) == to_toml(config)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(list(SweepFile.model_fields)), VALUES, max_size=1), KEYS, VALUES)
def test_any_value_in_a_sweep_file_gives_a_space_or_a_clear_error(scratch, top, key, value):
    scratch.write_text(tomli_w.dumps({"trials": 2, "space": {key: value}, **top}), encoding="utf-8")
    try:
        space = parse_space(load_sweep(str(scratch)))
    except ConfigError as error:
        assert is_clear(error)
    else:
        assert describe(space).keys() == space.keys() and all(axis.probes() for axis in space.values())
