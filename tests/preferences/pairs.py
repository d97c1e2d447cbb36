"""Made-up preference data, and a run on it."""

import json
import random

from tests.tiny import tiny_config

DPO = {"plugins.dpo.beta": 0.5, "training.seq_len": 64, "data.chat_template": "plain", "data.num_workers": 0}
DPO |= {"optimizer.name": "SGD", "optimizer.lr": 0.05, "model.args.init_std": 0.1}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def made_up_pairs(count=40):
    draw = random.Random(0)

    def text(letters, most):
        return "".join(draw.choices(letters, k=draw.randint(1, most)))

    return [{"prompt": text("pq", 9) + "?", "chosen": text("ab", 12), "rejected": text("cd", 12)} for _ in range(count)]


def settings_for(folder, records=None):
    path = write_records(folder / "pairs.jsonl", records or made_up_pairs())
    return DPO | {"training.dataset_path": str(path)}


def pairs_config(folder, more=None, run="run", records=None):
    return tiny_config(folder, settings_for(folder, records) | (more or {}), run)
