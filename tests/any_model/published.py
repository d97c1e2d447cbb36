"""A type as it is published: saved by the library in bfloat16 shards, under its composite class where it has one.

Each check returns what is wrong, or nothing.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gpu_rules.stand_in import as_on_a_gpu
from tests.tiny import tiny_config
from torchtitan_like.data import load_tokenizer
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.models.transformers.wrapper import our_name
from torchtitan_like.tools.export import empty_folder, plan_adapter, plan_model
from torchtitan_like.trainer import Trainer

TOKENS = torch.arange(64).view(2, 32) * 3
COMPOSITES = (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)


def tensors_in(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, use_cache=False).logits


def gap(ours, theirs):
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    return None if error <= 1e-4 else f"{error:.1e}"


class Published:
    def __init__(self, folder, flavor, settings):
        self.folder, self.base, self.flavor = Path(folder), Path(folder) / "published", flavor
        self.settings = settings | {"checkpoint.initial_load_path": str(self.base), "checkpoint.enable": True}
        self.settings |= {"model.tokenizer": None, "model.args.output_router_logits": None}

    def save(self):
        """It is loaded in bfloat16 first, so that what the library keeps in float32 is stored so."""
        if self.base.exists():
            return
        config = AutoConfig.from_pretrained(self.flavor)
        found = [mapping[type(config)] for mapping in COMPOSITES if type(config) in mapping]
        self.cls = found[0] if found and "text_config" in config.sub_configs else AutoModelForCausalLM
        torch.manual_seed(0)
        model = self.cls.from_config(config) if self.cls is AutoModelForCausalLM else self.cls(config)
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.05 * torch.randn_like(weight) if weight.is_floating_point() else 0
        model.save_pretrained(self.folder / "wide")
        if type(model.config) is not type(config):
            config.save_pretrained(self.folder / "wide")
        narrow = self.cls.from_pretrained(self.folder / "wide", dtype=torch.bfloat16)
        narrow.save_pretrained(self.base, max_shard_size="100KB")
        load_tokenizer("bytes").save(self.base)
        report = AutoModelForCausalLM.from_pretrained(self.base, output_loading_info=True)[1]
        self.classes = dict.fromkeys([self.cls] if report["missing_keys"] else [AutoModelForCausalLM, self.cls])

    def train(self, run, settings):
        self.save()
        trainer = Trainer(tiny_config(self.folder, self.settings | settings, run))
        trainer.train()
        return trainer, TrainedModel(self.folder / run)

    def comes_back(self):
        """It computes what the library's loads as, and a run that changes nothing exports what it imported."""
        trainer, trained = self.train("unchanged", {"optimizer.lr": 0.0})
        with torch.no_grad():
            ours = trainer.model_parts[0].eval()(TOKENS)
        if error := gap(ours, logits_of(next(iter(self.classes)).from_pretrained(self.base, dtype=torch.float32))):
            return f"its logits differ by {error}"
        plan_model(trained).write(empty_folder(str(out := self.folder / "back")), 10**9)
        before, after = tensors_in(self.base), tensors_in(out)
        for name in before.keys() ^ after.keys():
            return f"only one of the import and the export has {name}"
        for name, tensor in before.items():
            if tensor.dtype != after[name].dtype or not torch.equal(tensor, after[name]):
                return f"{name} has changed"
        settings = [AutoConfig.from_pretrained(each).to_dict() | {"_name_or_path": ""} for each in (self.base, out)]
        for table in (*settings, *(each.get("text_config") or {} for each in settings)):
            for key in table.keys() & (table.get("rope_parameters") or {}).keys():  # Repeated for transformers 4.
                if table[key] in (None, table["rope_parameters"][key]):
                    del table[key]
        if settings[0] != settings[1]:
            return f"the settings differ in {[key for key in settings[1] if settings[0].get(key) != settings[1][key]]}"
        for file in (file for file in self.base.glob("*.json") if not file.name.startswith(("model.", "config."))):
            if json.loads(file.read_text()) != json.loads((out / file.name).read_text()):
                return f"{file.name} has changed"

    def casts(self):
        """Where a GPU casts the weights for a bfloat16 step, each has the dtype in which the library loads it."""
        self.save()
        settings = {"training.mixed_precision_param": "bfloat16", "checkpoint.enable": False}
        with as_on_a_gpu(compiles=False):
            trainer, used = Trainer(tiny_config(self.folder, self.settings | settings, "cast")), {}
            (model,) = trainer.model_parts
            model.register_forward_hook(lambda *_: used.update({name: x.dtype for name, x in model.named_parameters()}))
            trainer.train()
        if torch.bfloat16 in used.values():  # A model that cannot be cut at its blocks is left to autocast.
            theirs = AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.bfloat16)
            for name, weight in theirs.named_parameters():
                if used[our_name(name)] != weight.dtype:
                    return f"{name} is used in {used[our_name(name)]}"

    def adapts(self):
        """After a bfloat16 step, `peft` loads the default adapter, on either class, with the merged model's logits."""
        from peft import PeftModel

        settings = {"plugins.lora.rank": 2, "optimizer.name": "AdamW", "optimizer.lr": 0.01}
        _, trained = self.train("lora", settings | {"training.mixed_precision_param": "bfloat16"})
        plan_model(trained).write(empty_folder(str(self.folder / "merged")), 10**9)
        plan_adapter(trained, None).write(empty_folder(str(self.folder / "adapter")), 10**9)
        for cls in self.classes:
            base = cls.from_pretrained(self.base, dtype=torch.float32)
            merged = logits_of(cls.from_pretrained(self.folder / "merged", dtype=torch.float32))
            if not gap(logits_of(base), merged):
                return "the step changed nothing"
            if error := gap(logits_of(PeftModel.from_pretrained(base, self.folder / "adapter")), merged):
                return f"on {type(base).__name__}, peft's logits differ by {error}"
