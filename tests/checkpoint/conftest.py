import shutil
from types import SimpleNamespace

import pytest

from tests.checkpoint.runs import live_state, train
from tests.tiny import logged


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A run of six steps, saved at 2, 4 and 6."""
    folder = tmp_path_factory.mktemp("unbroken")
    trainer = train(folder)
    return SimpleNamespace(run=folder / "run", state=live_state(trainer), losses=logged(trainer.config))


@pytest.fixture
def finished(unbroken, tmp_path):
    """The checkpoint folder of a copy of that run, at `tmp_path / "run"`."""
    shutil.copytree(unbroken.run, tmp_path / "run")
    return tmp_path / "run" / "checkpoint"
