import json
import os
import shutil
from pathlib import Path

import fsspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.snapshot.projects import commit_all, git, gits_list, write
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.snapshot import contents, take_snapshot
from torchtitan_like.snapshot.files import source_files

TREE = {
    ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/top.txt\r\nbuild/\r\ndocs/**/*.tmp\r\n\\#x\r\nd/*\r\n!d/small\r\n",
    "sub/.gitignore": "!*.log\nlocal.py\n/deep/\n!build/\n",
    **dict.fromkeys(["a.py", "a.log", "keep.log", "top.txt", "#x", "naïve name.py", "x[1].py", "lib/build"], "text"),
    **dict.fromkeys(["build/keep.log", "docs/a/b/c.tmp", "docs/c.md", "d/big", "d/small/a", "local.py"], "text"),
    **dict.fromkeys(["sub/b.log", "sub/top.txt", "sub/local.py", "sub/deep/a", "sub/x/deep/a", "sub/build/a"], "text"),
}


def on_disk(snapshot):
    found = (path for path in snapshot.path.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(str(path.relative_to(snapshot.path)) for path in found if path.name != ".snapshot.json")


def test_the_file_list_equals_gits_own_with_and_without_a_repository(project, tmp_path):
    write(project, TREE)
    (project / "link").symlink_to("docs")
    without = take_snapshot(tmp_path / "copies")
    git(project, "init", "-q")
    assert on_disk(without) == on_disk(take_snapshot(tmp_path / "copies")) == gits_list(project)
    assert "sub/b.log" in without.files and "build/keep.log" not in without.files


PIECES = st.sampled_from(["a", "b", "*", "**", "*.py", "?", "[ab]", "[!a]", "a*", "x.py"])
RULES = st.lists(
    st.tuples(
        st.sampled_from(["", "!"]),
        st.sampled_from(["", "/"]),
        st.lists(PIECES, min_size=1, max_size=3).map("/".join),
        st.sampled_from(["", "/", " "]),
    ).map("".join),
    max_size=5,
).map("\n".join)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(RULES, RULES)
def test_any_ignore_rules_mean_what_they_mean_to_git(project, tmp_path, top, nested):
    if not (tmp_path / "other.git").exists():
        write(project, dict.fromkeys(["x.py", "a/x.py", "a/a/a", "a/b/x.py", "a/b/a/b", "b/a", "b/b/x.py", "ab"], ""))
        git(tmp_path, "init", "-q", "--bare", "other.git")
    write(project, {".gitignore": top, "a/.gitignore": nested})
    elsewhere = (f"--git-dir={tmp_path / 'other.git'}", "--work-tree=.")
    expected = git(project, *elsewhere, "ls-files", "-o", "--exclude-standard").split()
    assert sorted(str(path.relative_to(project)) for path in source_files(project)) == sorted(expected)


def test_uncommitted_work_and_nested_repositories_are_copied(project, tmp_path):
    write(project, {"model.py": "old", "gone.py": "", "forced.log": "", "run.sh": ""})
    commit_all(project)
    write(project, {"model.py": "new", "draft.py": "", ".gitignore": "*.log", "vendor/lib.py": "", "vendor/x.o": ""})
    write(project, {"vendor/.gitignore": "*.o"})
    git(project / "vendor", "init", "-q")
    (project / "gone.py").unlink()
    (project / "run.sh").chmod(0o755)
    snapshot = take_snapshot(tmp_path / "copies")
    expected = [".gitignore", "draft.py", "forced.log", "model.py", "run.sh", "vendor/.gitignore", "vendor/lib.py"]
    assert on_disk(snapshot) == expected
    assert (snapshot.path / "model.py").read_text() == "new"
    assert os.access(snapshot.path / "run.sh", os.X_OK)


@pytest.mark.parametrize("repository", [False, True])
def test_environments_outputs_and_links_out_of_the_tree_stay_behind(project, tmp_path, repository, capsys):
    junk = ["env/pyvenv.cfg", "env/lib/x.py", "c/conda-meta/history", "outputs/a", "r/config.toml", "r/metrics.jsonl"]
    write(project, dict.fromkeys([*junk, "pkg/__pycache__/a.pyc", "pkg/a.py", "pkg/outputs/b.py"], "text"))
    write(tmp_path, {"private/key": "secret"})
    (project / "out").symlink_to(tmp_path / "private")
    (project / "key").symlink_to("../private/key")
    (project / "absolute").symlink_to(project / "pkg/a.py")
    if repository:
        git(project, "init", "-q")
    take_snapshot("copies")
    snapshot = take_snapshot("copies")
    assert on_disk(snapshot) == ["absolute", "pkg/a.py", "pkg/outputs/b.py"]
    assert (snapshot.path / "absolute").resolve() == snapshot.path / "pkg/a.py"
    assert "a link to outside" in capsys.readouterr().err


def test_too_much_is_refused_with_the_largest_files_and_nothing_written(project, tmp_path, cli, monkeypatch):
    write(project, {"a.py": "x", "data/huge.bin": "x" * 900_000, "big.bin": "x" * 300_000})
    status, _, err = cli("snapshot", "--folder", tmp_path / "copies", "--max-mb", "1")
    assert status == 2 and 0 < err.index("data/huge.bin") < err.index("big.bin")
    monkeypatch.setattr(contents, "MAX_FILES", 2)
    with pytest.raises(ConfigError, match="more than 2 files"):
        take_snapshot(tmp_path / "copies")
    assert not (tmp_path / "copies").exists()


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    return str(tmp_path / "copies") if request.param == "local" else f"memory://{tmp_path.name}/copies"


def test_an_existing_snapshot_is_an_error_unless_reuse_is_asked_for(project, folder, cli):
    write(project, {"pkg/model[1].py": "old"})
    (project / "link").symlink_to("pkg")
    status, location, _ = cli("snapshot", "--folder", folder, "--id", "run 1")
    assert status == 0
    write(project, {"pkg/model[1].py": "new"})
    status, _, err = cli("snapshot", "--folder", folder, "--id", "run 1")
    assert status == 2 and "already holds" in err
    assert cli("snapshot", "--folder", folder, "--id", "run 1", "--reuse")[:2] == (0, location)
    assert (take_snapshot(folder, "run 1", reuse=True).path / "link/model[1].py").read_text() == "old"
    assert (take_snapshot(folder, "run 2").path / "link/model[1].py").read_text() == "new"


def test_a_half_written_snapshot_is_never_reused(project, folder):
    write(project, {"model.py": "old", "stale.py": ""})
    fs, path = fsspec.url_to_fs(take_snapshot(folder, "run").location)
    fs.rm(f"{path}/.snapshot.json")
    (project / "stale.py").unlink()
    write(project, {"model.py": "new"})
    snapshot = take_snapshot(folder, "run", reuse=True)
    assert on_disk(snapshot) == ["model.py"] and not fs.exists(f"{path}/stale.py")
    assert (snapshot.path / "model.py").read_text() == "new"


def test_a_full_disk_leaves_no_snapshot(project, tmp_path, monkeypatch):
    write(project, {"model.py": "text"})

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(RunError, match="No space left"):
        take_snapshot(tmp_path / "copies", "run")
    assert not list((tmp_path / "copies").iterdir())


def test_a_changed_copy_is_refused(project, tmp_path):
    write(project, {"model.py": "old"})
    write(take_snapshot(tmp_path / "copies", "run").path, {"model.py": "odd"})
    with pytest.raises(ConfigError, match="model.py is missing or has changed"):
        take_snapshot(tmp_path / "copies", "run", reuse=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"files": {"../escaped": ""}}, "points outside"),
        ({"links": {"up": "../.."}}, "points outside"),
        ({"files": None}, "damaged"),
    ],
)
def test_a_bad_manifest_is_refused(project, folder, change, message):
    write(project, {"model.py": "old"})
    snapshot = take_snapshot(folder, "run")
    with fsspec.open(f"{snapshot.location}/.snapshot.json", "w") as file:
        json.dump(snapshot.manifest | change, file)
    with pytest.raises(ConfigError, match=message):
        take_snapshot(folder, "run", reuse=True)


def test_a_machine_without_git_still_follows_the_ignore_files(project, tmp_path, monkeypatch):
    write(project, TREE)
    git(project, "init", "-q")
    expected = gits_list(project)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("git") is None
    assert on_disk(take_snapshot(tmp_path / "copies")) == expected
