"""Runs the commands and the Python of the docs, page by page, as a reader who has done the README's first run would.

    python scripts/check_docs.py                 # every page
    python scripts/check_docs.py tutorial -v     # one page, with the commands' output
    python scripts/check_docs.py --list          # what would be run, shrunk or left out

An example runs as typed unless `RULES` says otherwise. Commands in running text are mentions or have placeholders, so
only their flags are checked, as are those of the commands that are left out.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.doc_examples import CHECKOUT, PAGES, Example, check_flags, examples
from torchtitan_like.config.faults import STOPPED_BY_SIGNAL

SMALL = "--model.args.dim 64 --model.args.n_layers 1"
SHORT = "--training.steps 12 --validation.steps 2"
TIME_LIMIT = 900


@dataclass(frozen=True)
class Rule:
    pattern: str
    """Searched for in `PAGE: TEXT`. The first rule that matches applies."""
    left_out: str = ""
    """Why the example cannot be run here."""
    add: str = ""
    """Arguments to append."""
    before: str = ""
    """A command that makes what the page takes for granted."""
    interrupt_at: str = ""
    """Press Ctrl-C when the output matches this."""
    prints: str = ""
    online: bool = False


RULES = [
    Rule(r"pip install \./wide_llama", add="--no-deps --no-build-isolation --target site"),
    Rule(r"pip install|-m venv|git clone", left_out="needs a package index; scripts/check_install.sh installs"),
    Rule(r"tutorial.md: .*Ctrl-C", interrupt_at=r"step +60/", prints="Stopped at step"),
    Rule(r"tutorial.md: .*--nproc 2", prints="Resumed from"),
    Rule(r"tutorial.md: .*--chat", prints="The break statement."),
    Rule(r"tutorial.md: |research.md: torchtitan"),
    Rule(r"sbatch |RDZV_ENDPOINT=", left_out="needs a cluster"),
    Rule(r"outputs/moved", left_out="needs a run of torchtitan; scripts/check_torchtitan.py makes one"),
    Rule(r"scripts\.null_gpu", left_out="needs torch's CUDA build"),
    Rule(r"COMM_MODE=fake_backend"),
    Rule(r"--image cat\.jpg", left_out="needs a photograph, and downloads a model"),
    Rule(r"--tasks", left_out="downloads the tasks' data"),
    Rule(r"smollm2", online=True, add="--training.steps 3"),
    Rule(r"scripts/(test|check_\w+)\.", left_out="is a check itself"),
    Rule(r"python scripts/", left_out="is a long measurement"),
    Rule(r"contract.md: (hidden|sharding) = |verify.md: def ", left_out="is a fragment"),
    Rule(r"tensorboard --logdir", interrupt_at="http://localhost"),
    Rule(r"plot .*outputs/speedrun", before=f"torchtitan-like train speedrun {SHORT}"),
    Rule(r"replay outputs/exact", prints="matches the record"),
    Rule(r"train speedrun +#", add=SHORT),
    Rule(r"(train|run_train\.sh)\b.*my\.toml|my\.toml.*run_train", add='--job.dump_folder "$(mktemp -d outputs/XXX)"'),
    Rule(r"train \S*(_debug|config\.toml)", add=SHORT),
    Rule(r"--model.name", add=SHORT),
    Rule(r"torchtitan-like (train(?= debug| --|\s*$|\s+#)|sweep lr)|run_train\.sh", add=SMALL),
]

MY_CONFIG = "[model.args]\ndim = 64\nn_layers = 1\n[training]\nsteps = 10\nseq_len = 32\nlocal_batch_size = 2\n"


def rule_for(example: Example) -> Rule:
    return next((rule for rule in RULES if re.search(rule.pattern, f"{example.page.name}: {example.text}")), Rule(""))


def is_runnable(example: Example) -> bool:
    return example.language == "sh" or (example.language == "python" and not example.file)


class Shell:
    def __init__(self, online: bool, verbose: bool) -> None:
        self.verbose = verbose
        self.environment = os.environ | {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "0" if online else "1",
        }

    def run(self, command: str | list[str], folder: Path, interrupt_at: str = "", prints: str = "") -> None:
        """Raises RuntimeError with the end of the output if the command fails."""
        process = subprocess.Popen(
            ["bash", "-c", command] if isinstance(command, str) else command,
            cwd=folder,
            env=self.environment | {"PYTHONPATH": os.pathsep.join([str(CHECKOUT), str(folder / "site")])},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # So that a signal reaches all of its processes, as a terminal's does.
        )
        assert process.stdout
        timer = threading.Timer(TIME_LIMIT, os.killpg, [process.pid, signal.SIGKILL])
        timer.start()
        lines, allowed = [], (0, STOPPED_BY_SIGNAL) if interrupt_at else (0,)
        try:
            for line in process.stdout:
                lines.append(line)
                print(f"    {line}" if self.verbose else "", end="", flush=True)
                if interrupt_at and re.search(interrupt_at, line):
                    time.sleep(1)  # As a person would; a server prints its address before it handles signals.
                    os.killpg(process.pid, signal.SIGINT)
                    interrupt_at = ""
            process.wait()
        finally:
            timer.cancel()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode not in allowed or prints not in "".join(lines):
            fault = f"exit status {process.returncode}" if process.returncode else f"did not print {prints!r}"
            raise RuntimeError(f"{fault}\n" + "".join(f"    {line}" for line in lines[-15:]))


def make_start(folder: Path, shell: Shell) -> None:
    """The files that pages call the reader's own, and the finished default run."""
    (folder / "corpus").mkdir(parents=True)
    for page in PAGES:
        shutil.copy(page, folder / "corpus" / f"{page.stem}.txt")
    shutil.copy(CHECKOUT / "docs/faults.md", folder / "held_out.txt")
    (folder / "my.toml").write_text(MY_CONFIG)
    (folder / "run_train.sh").symlink_to(CHECKOUT / "run_train.sh")
    shutil.copytree(CHECKOUT / "examples", folder / "examples")
    shell.run(f"torchtitan-like train {SMALL}", folder)


def plan(example: Example, online: bool) -> str:
    rule = rule_for(example)
    if rule.left_out or (rule.online and not online):
        return f"left out: it {rule.left_out or 'downloads a model (--online runs it)'}"
    return f"with {rule.add}" if rule.add else "as typed"


def run_example(example: Example, folder: Path, shell: Shell) -> None:
    rule = rule_for(example)
    if rule.before:
        shell.run(rule.before, folder)
    if example.language == "python":
        (folder / "example.py").write_text(example.text, encoding="utf-8")
        shell.run([sys.executable, "example.py"], folder)
    else:
        shell.run(f"{re.sub(r' +# .*', '', example.text)} {rule.add}", folder, rule.interrupt_at, rule.prints)


def check_page(page: Path, folder: Path, shell: Shell, online: bool) -> int:
    """Returns the number of failures."""
    failures = 0
    for example in examples(page):
        if example.file:
            (folder / example.file).parent.mkdir(exist_ok=True)
            (folder / example.file).write_text(example.text, encoding="utf-8")
        start, how = time.monotonic(), plan(example, online)
        try:
            if example.language in ("sh", "inline"):
                check_flags(example.text)
            if is_runnable(example):
                print(f"{example}\n  {how}", flush=True)
                if not how.startswith("left out"):
                    run_example(example, folder, shell)
                    print(f"  ok, {time.monotonic() - start:.0f} s")
        except (RuntimeError, ValueError) as error:
            print(f"FAILED {example}: {error}")
            failures += 1
    return failures


def main() -> int:
    by_name = {page.stem: page for page in PAGES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", help=f"any of {', '.join(by_name)} (default: all)")
    parser.add_argument("--list", action="store_true", help="run nothing")
    parser.add_argument("--online", action="store_true", help="also run what downloads a model from the hub")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and leave it")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the output of the commands")
    options = parser.parse_args()
    if unknown := set(options.pages) - set(by_name):
        parser.error(f"no such page: {', '.join(unknown)}")
    pages = [by_name[name] for name in options.pages or by_name]
    if options.list:
        for example in filter(is_runnable, (example for page in pages for example in examples(page))):
            print(f"{example}\n  {plan(example, options.online)}")
        return 0

    signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, children would ignore Ctrl-C.
    shell, failures = Shell(options.online, options.verbose), 0
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).resolve()
        for page in pages:
            folder = work / f"the {page.stem} pagé"  # Every command then meets a space and an accent.
            if page.stem == "tutorial":
                folder.mkdir(parents=True)
            else:
                if not (work / "start").exists():
                    make_start(work / "start", shell)
                shutil.copytree(work / "start", folder, symlinks=True)
            failures += check_page(page, folder, shell, options.online)
    print(f"{failures} failed" if failures else "All passed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
