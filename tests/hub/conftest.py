import pytest

from tests.hub.models import importing, save_random_llama, train


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """A Hugging Face folder, the model in it, and a run whose checkpoint holds the same weights. Only to be read."""
    folder = tmp_path_factory.mktemp("imported")
    theirs = save_random_llama(folder / "source")
    return folder / "source", theirs, train(importing(folder, folder / "source"))[0]
