import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working directory, with git blind to the user's own settings."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "no-config"))
    root = tmp_path / "my projé"
    root.mkdir()
    monkeypatch.chdir(root)
    return root
