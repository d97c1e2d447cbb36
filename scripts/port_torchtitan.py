"""Ports torchtitan 0.2.2's Llama folder and dataloader by their imports alone, trains them, and runs `verify`.

    python scripts/port_torchtitan.py FOLDER                    # downloads the wheel with pip
    python scripts/port_torchtitan.py FOLDER --wheel FILE --layout tp=2 --model.flavor debugmodel_flex_attn

FOLDER gets the ported package, a corpus and `run.toml`. Flags with a dot go to both commands. The loader needs
`datasets`.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

WHEEL = "torchtitan-0.2.2-py3-none-any.whl"
PLACES = {"torchtitan/models/llama3/": "their_llama/", "torchtitan/hf_datasets/text_datasets.py": "their_data.py"}
LAYOUTS = ["dp_shard=2", "tp=2", "pp=2"]
REGISTER = """from their_llama import get_train_spec
from torchtitan_like.compat import register_train_spec

register_train_spec("their_llama", get_train_spec())
"""
CONFIG = """job = {dump_folder = "run"}
experimental = {custom_import = "register.py"}
model = {name = "their_llama", flavor = "debugmodel"}
training = {dataset = "c4_test", dataset_path = "corpus", steps = 20, seq_len = 64, local_batch_size = 4}
lr_scheduler = {warmup_steps = 2}
activation_checkpoint = {mode = "selective", selective_ac_option = "2"}
"""


def with_our_imports(source: str) -> str:
    source = source.replace("from torchtitan.hf_datasets.text_datasets import", "from their_data import")
    return re.sub(r"(?m)^from torchtitan\.[\w.]+ import", "from torchtitan_like.compat import", source)


def port(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for theirs, ours in PLACES.items():
            for name in (name for name in archive.namelist() if name.startswith(theirs) and name.endswith(".py")):
                path = folder / (ours + name.removeprefix(theirs))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(with_our_imports(archive.read(name).decode()), encoding="utf-8")
    paragraphs = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8").split("\n\n")
    (folder / "corpus").mkdir(exist_ok=True)
    (folder / "corpus/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    (folder / "register.py").write_text(REGISTER)
    (folder / "run.toml").write_text(CONFIG)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wheel", type=Path)
    parser.add_argument("--layout", action="append", help=f"default: {' '.join(LAYOUTS)}")
    options, flags = parser.parse_known_args()
    folder = options.folder.resolve()
    if not options.wheel:
        download = ["download", "torchtitan==0.2.2", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
        subprocess.run([shutil.which("pip") or "pip", *download], check=True)
    port(options.wheel or folder / WHEEL, folder)

    paths = os.pathsep.join([str(folder), str(Path(__file__).resolve().parents[1])])
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    layouts = [f"--layout={layout}" for layout in options.layout or LAYOUTS]
    for command in (["train", "run.toml"], ["verify", "run.toml", *layouts]):
        line = [sys.executable, "-m", "torchtitan_like", *command, *flags]
        if status := subprocess.run(line, cwd=folder, env=environment).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
