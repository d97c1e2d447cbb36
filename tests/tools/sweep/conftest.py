import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A small project as the working directory, since every sweep copies that."""
    root = tmp_path / "my projé"
    root.mkdir()
    monkeypatch.chdir(root)
    return root
