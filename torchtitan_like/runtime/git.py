"""What git knows about a folder. Git may be missing, and the folder may be in no repository."""

import os
import subprocess
from pathlib import Path
from typing import Any

from torchtitan_like.redact import CREDENTIAL_FILES, CREDENTIAL_FOLDERS, redact

PACKAGE = Path(__file__).resolve().parents[1]
MAX_DIFF_CHARACTERS = 2**22
MAX_UNTRACKED_NAMES = 1000


def git(folder: Path, *arguments: str) -> str | None:
    """Run a git command, and return its output, or None if it fails."""
    # A hook's GIT_DIR would point every call at its repository; and a job must not lock its author's index.
    environment = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_INDEX_FILE")}
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def repository_of(folder: Path) -> Path | None:
    """Find the top of the repository that `folder` is in. A folder that the repository ignores is in none."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    top = git(folder, "rev-parse", "--show-toplevel")
    if top is None:
        return None
    repository = Path(top.removesuffix("\n"))
    return repository if repository == folder or git(folder, "check-ignore", "-q", ".") is None else None


def git_state(folder: Path) -> dict[str, Any] | None:
    """Describe the repository around `folder`: its commit, and how the working tree differs from that."""
    top = repository_of(folder)
    if top is None:
        return None
    status = (git(top, "status", "--porcelain=v2", "--branch", "--untracked-files=normal", "-z") or "").split("\0")
    branch = dict(line[2:].split(" ", 1) for line in status if line.startswith("# branch."))
    patch = ("--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
    names = (*CREDENTIAL_FILES, *(f"{folder}/**" for folder in CREDENTIAL_FOLDERS))
    left_out = [f":(exclude,glob)**/{name}" for name in names]
    diff = git(top, "diff", *patch, "HEAD", "--", *left_out) or ""
    return {
        "repository": str(top),
        "commit": None if branch.get("branch.oid") == "(initial)" else branch.get("branch.oid"),
        "branch": branch.get("branch.head"),
        "untracked": [line[2:] for line in status if line.startswith("? ")][:MAX_UNTRACKED_NAMES],
        "diff": redact(diff[:MAX_DIFF_CHARACTERS]),
        "diff_is_cut": len(diff) > MAX_DIFF_CHARACTERS,
    }


def repositories(root: Path) -> dict[str, Any]:
    """Return the git state of the project, and of this package if that is a checkout of its own."""
    project = git_state(root)
    is_inside = project is not None and PACKAGE.is_relative_to(project["repository"])
    states = {"project": project, "package": None if is_inside else git_state(PACKAGE)}
    return {name: state for name, state in states.items() if state}
