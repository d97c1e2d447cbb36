import sys

import pytest
import transformers.dynamic_module_utils

from tests.hub.models import importing, save_random_llama, train


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """A Hugging Face folder, the model in it, and a run whose checkpoint holds the same weights. Only to be read."""
    folder = tmp_path_factory.mktemp("imported")
    theirs = save_random_llama(folder / "source")
    return folder / "source", theirs, train(importing(folder, folder / "source"))[0]


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """`transformers` copies an export's code to a cache, and imports it from there. This test gets an empty one."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
