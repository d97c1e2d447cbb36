"""Record what a release offers and stores, for tests/release to check of every later version.

    python scripts/record_release.py CHECKOUT NAME

CHECKOUT holds the released code, which alone runs. The record goes into tests/release/NAME.
"""

import argparse
import getpass
import json
import os
import random
import re
import shutil
import socket
import sys
import tarfile
from pathlib import Path

import tomli_w

HERE = Path(__file__).resolve().parents[1]
STAGE = Path("/tmp/torchtitan-like-release")
"""Runs and caches store absolute paths, so they are made in a folder whose name says nothing of the machine."""

ON_CPU = {
    "training.dataset_path": "corpus.jsonl",
    "training.device": "cpu",
    "training.mixed_precision_param": "float32",
    "compile.enable": False,
    "metrics.log_freq": 1,
    "metrics.enable_tensorboard": False,
}
SHORT = ON_CPU | {"training.steps": 3, "job.sample_tokens": 0, "checkpoint.enable": False, "validation.steps": 1}
TINY = ON_CPU | {
    "model.args": {"dim": 8, "n_layers": 2, "n_heads": 2, "ffn_dim": 8, "tie_embeddings": True},
    "training.steps": 2,
    "training.seq_len": 16,
    "training.local_batch_size": 2,
    "training.global_batch_size": 4,
    "optimizer.lr": 0.02,
    "lr_scheduler": {"warmup_steps": 1, "total_steps": 8},
    "validation": {"enable": True, "fraction": 0.1, "steps": 1},
}
EXPERTS = {"model.args.n_experts": 4, "model.args.top_k": 2, "model.args.expert_dim": 8}
LATENT = {"model.args.rope_dim": 4, "model.args.kv_lora_rank": 4, "model.args.n_shared_experts": 1}
CONFIGS = {
    "dense": {},
    "experts": {"model.name": "deepseek_v3", "model.flavor": "tiny", "optimizer.name": "Muon", **EXPERTS, **LATENT},
    "lora": {"plugins.lora.rank": 2, "plugins.ema.decay": 0.5, "checkpoint.initial_load_path": "runs/dense"},
    "exact": {"training.exact": True},
    "chat": {"training.dataset_path": "chats.jsonl", "training.seq_len": 64, "data.chat_template": "plain"},
    "transformers": {"model": {"name": "transformers", "flavor": "library_model"}},
}
LIBRARY_MODEL = {"model_type": "gpt2", "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 64, "vocab_size": 257}
STORED_RUNS = ("dense", "experts", "lora", "exact", "chat", "transformers")
EJECTED = ("dense",)
SWEEP = {
    "config": "dense.toml",
    "folder": "sweep",
    "sampler": "grid",
    "set": {"checkpoint.enable": False},
    "space": {"optimizer.lr": [0.01, 0.03]},
}


def flags(settings):
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def run(*command):
    from tests.release import runs

    if runs.run(list(command)) != 0:
        sys.exit(f"the release fails at: {' '.join(command)}")


def write_inputs():
    from torchtitan_like.config.overrides import set_key

    draw, words = random.Random(0), ["the", "loss", "falls", "on", "every", "rank", "and", "step", "é"]
    texts = [" ".join(draw.choices(words, k=draw.randint(5, 60))) for _ in range(60)]
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    chats = [[{"role": "user", "content": x[:12]}, {"role": "assistant", "content": x[-12:]}] for x in texts]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    Path("library_model").mkdir()
    Path("library_model/config.json").write_text(json.dumps(LIBRARY_MODEL))
    Path("sweep.toml").write_text(tomli_w.dumps(SWEEP))
    for name, settings in CONFIGS.items():
        raw = {}
        for key, value in json.loads(json.dumps({"job.dump_folder": f"runs/{name}"} | TINY | settings)).items():
            set_key(raw, key, value)
        Path(f"{name}.toml").write_text(tomli_w.dumps(raw))


def store():
    """Leave in the working directory what users would have kept."""
    write_inputs()
    run("sweep", "sweep.toml", "--trials=1")  # First, since it copies the whole folder.
    for name in STORED_RUNS:
        run("train", f"{name}.toml", "--data.cache_folder=cache")
    run("average", "runs/dense", "runs/exact", "--out", "runs/averaged")
    for name in EJECTED:
        run("eject", f"{name}.toml", f"ejected_{name}.py")
    run("new-model", "my_model")
    run("snapshot", "my_model", "--folder=snapshots", "--id=kept")


def trainings():
    """The command and dump folder of each run that the tests repeat."""
    from torchtitan_like.config import shipped_configs

    laptop = [name for name in shipped_configs() if name.endswith("debug") or name == "speedrun"]
    fresh = {f"shipped {name}": ["train", name, *flags(SHORT | {"lr_scheduler.total_steps": 150})] for name in laptop}
    fresh |= {f"ejected {name}": [f"ejected_{name}.py", "--training.steps=3"] for name in EJECTED}
    fresh["new-model"] = ["train", "my_model/config.toml", *flags(SHORT | {"training.seq_len": 16})]
    for number, (name, command) in enumerate(fresh.items()):
        yield name, [*command, f"--job.dump_folder=runs/{number}"], f"runs/{number}"
    for name in STORED_RUNS:
        yield f"resumed {name}", ["train", f"{name}.toml", "--training.steps=5"], f"runs/{name}"


def use_stored():
    """What the release itself makes of the stored files."""
    from tests.release import runs

    results = {"exports": {}, "trainings": {}}
    for name in (*STORED_RUNS, "averaged"):
        run("export", f"runs/{name}", f"exports/{name}")
        results["exports"][name] = runs.exported(f"exports/{name}")
    for name, command, folder in trainings():
        run(*command)
        results["trainings"][name] = {"command": command, "folder": folder, "figures": runs.figures(folder)}
    run("sweep", "sweep.toml")
    results["sweep"] = {trial.name: runs.figures(trial) for trial in sorted(Path("sweep/trials").iterdir())}
    corpus = Path("corpus.jsonl").resolve()
    status = corpus.stat()
    results["corpus"] = {"path": str(corpus), "st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": status.st_ctime_ns}
    return results


def keep(target):
    """Copy the working directory without what describes this machine, and with the sweep's source packed."""
    shutil.copytree(".", target, ignore=shutil.ignore_patterns("__pycache__", "*.lock", "lock", "log.txt", "*.png"))
    for file in target.rglob("launch-*.json"):
        launch = json.loads(file.read_text())
        launch["command"] = ["torchtitan-like"]
        launch["packages"] = {name: launch["packages"][name] for name in ("torch", "torchtitan_like")}
        launch["hardware"] |= {"host": "host", "system": "Linux", "cpu": None}
        file.write_text(json.dumps(launch, indent=1) + "\n")
    journal = target / "sweep/study.journal"
    journal.write_text(journal.read_text().replace(f'"{socket.gethostname()}:', '"host:'))
    places = [HERE, Path.home(), Path(sys.prefix), f'"{socket.gethostname()}', f'"{getpass.getuser()}@']
    private = re.compile("|".join(re.escape(f"{place}/" if isinstance(place, Path) else place) for place in places))
    for file in filter(Path.is_file, target.rglob("*")):
        if found := private.search(file.read_text(errors="replace")):
            sys.exit(f"{file} holds {found[0]}, which belongs to this machine")
    with tarfile.open(target / "sweep/code.tar.xz", "w:xz") as tar:
        nobody = {"uid": 0, "gid": 0, "uname": "", "gname": "", "mtime": 0}
        tar.add(target / "sweep/code", "code", filter=lambda file: file.replace(**nobody, deep=False))
    shutil.rmtree(target / "sweep/code")


def write_json(path, record, depth=1):
    """One line for each entry at that depth, so that records of two releases can be compared with diff."""

    def show(value, level):
        if level == depth or not isinstance(value, dict):
            return json.dumps(value)
        lines = [f"{' ' * (level + 1)}{json.dumps(key)}: {show(item, level + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{' ' * level}}}"

    path.write_text(show(record, 0) + "\n")


def record(out):
    from tests.release import settings
    from torchtitan_like.config import shipped_configs

    out.mkdir()
    write_json(out / "commands.json", settings.describe_commands())
    write_json(out / "keys.json", settings.describe_keys())
    write_json(out / "tables.json", settings.describe_tables())
    write_json(out / "flavors.json", settings.describe_flavors())
    store()
    keep(out / "files")
    write_json(out / "results.json", {"shipped": list(shipped_configs())} | use_stored(), depth=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    parser.add_argument("name", help="its version, or its commit")
    options = parser.parse_args()
    package = options.checkout.resolve() / "torchtitan_like"
    if not package.is_dir():
        parser.error(f"{package.parent} has no folder torchtitan_like")
    if STAGE.exists():
        parser.error(f"{STAGE} exists; delete it unless another recording is under way")
    try:
        shutil.copytree(package, STAGE / "code" / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        (STAGE / "project").mkdir()
        os.chdir(STAGE / "project")
        sys.path[:0] = [str(STAGE / "code"), str(HERE)]
        os.environ.update(PYTHONPATH=sys.path[0], TORCHTITAN_LIKE_CACHE=str(STAGE / "cache"), OMP_NUM_THREADS="1")
        out = HERE / "tests" / "release" / options.name
        if out.exists():
            parser.error(f"{out} exists, and a release is recorded once")
        record(STAGE / "record")
        shutil.copytree(STAGE / "record", out)
    finally:
        shutil.rmtree(STAGE)
    print(f"Recorded in {out}")


if __name__ == "__main__":
    main()
