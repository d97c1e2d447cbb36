"""One image-text type against plain `transformers`, in one process and on two ranks. Results read as in `cases.py`.

In the first step, the first rank has a microbatch with three images and one with none, and the second rank has none.
The second step has none at all. The library gets each row alone, or under document masking each document.
"""

import math
import signal
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from tests.any_model.cases import AXES, BASE, PATIENCE, UNFINISHED, allowed, is_transposed, outcome, worst, write_log
from tests.any_model.shrink_images import picture, tiny_model
from tests.tiny import tiny_config
from torchtitan_like import engine
from torchtitan_like.engine.hf_model import open_model
from torchtitan_like.errors import RunError
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import first_names, local, named_parameters, named_weights
from torchtitan_like.models.transformers.wrapper import our_name
from torchtitan_like.nn.images import Images
from torchtitan_like.runtime.layouts import Layout, parse_layout
from torchtitan_like.step.batches import split_rows
from torchtitan_like.tools.export import empty_folder, plan_model
from torchtitan_like.tools.verify.runs import GRADIENT_FLOOR, _relative, _sizes

IMAGE_CHECKS = ("scratch", "export", "bfloat16", "documents", *AXES)
# By step, row and document: the size of its image, if it has one.
STEPS = [[[(96, 64), (64, 128)], [None, (64, 64)], *[[None, None]] * 4], [[None, None]] * 2]


def save_tiny(folder, kind):
    """Saves a model with noisy weights beside its processor. Returns both, and whether the processor is its own."""
    model, processor, is_own = tiny_model(kind)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.05 * torch.randn_like(weight) if weight.is_floating_point() else 0
            weight -= 4 if name.endswith("A_log") else 0  # As in `Case.save`.
    model.save_pretrained(folder)
    vars(processor).pop("video_processor", None)  # It is a stand-in.
    processor.tokenizer.save_pretrained(folder)
    processor.to_json_file(Path(folder, "processor_config.json"))
    Path(folder, "chat_template.jinja").write_text(processor.chat_template)
    return model, is_own


class ImageCase:
    def __init__(self, folder, kind):
        self.folder, self.kind, self.runs, self.records = Path(folder), kind, {}, {}

    def run(self, checks):
        """The results so far, and for each axis that is not refused, its run and the record to match."""
        try:
            self.plain, is_own = save_tiny(self.folder / "model", self.kind)
        except Exception:
            return {"one process": "untried: there is no tiny model and processor of it"}, {}
        results, runs = {"one process": outcome(self._against_plain, False)}, {}
        if results["one process"] != "ok":
            return results, runs
        results["own processor"] = "ok" if is_own else "untried: another of the same form stands in"
        if {"documents", "context"} & set(checks):
            results["documents"] = outcome(self._against_plain, True)
        others = {"scratch": self._scratch, "export": self._export, "bfloat16": self._bfloat16}
        results |= {name: outcome(check) for name, check in others.items() if name in checks}
        for axis in (axis for axis in AXES if axis in checks):
            packed, layout = axis == "context" and results["documents"] == "ok", parse_layout(AXES[axis])
            whole, parallelism = self.runs[packed], self._config(layout.overrides()).parallelism
            run = replace(whole, config=whole.config.model_copy(update={"parallelism": parallelism}), layout=layout)
            results[axis] = outcome(allowed, run)
            if results[axis] == "ok":
                results[axis], runs[self.kind, axis] = UNFINISHED, (run, self.weights, self.records[packed])
        return results, runs

    def _config(self, settings):
        start = {"checkpoint.initial_load_path": str(self.folder / "model"), "checkpoint.initial_load_in_hf": True}
        own = {"model.tokenizer": None, "model.args.reads_images": True, "training.global_batch_size": 8}
        return tiny_config(self.folder, BASE | start | own | {"training.seq_len": 128} | settings)

    def _against_plain(self, packed):
        """Packed rows are recomputed too."""
        settings = {"data.document_masking": True, "activation_checkpoint.mode": "full"} if packed else {}
        self.runs[packed] = run = engine.resolve(self._config(settings))
        if not packed:
            self.imported = open_model(self.folder / "model", reads_images=True)
            self.weights = {name: self.imported.read(name) for name in run.blueprint.state_dict()}
        self.records[packed] = [self._record(run.tokenizer.images, rows, packed) for rows in STEPS]
        return worst(errors_of(run, engine.join(run.config, Layout()), self.weights, self.records[packed]))

    def _record(self, ours, rows, packed):
        """Returns a batch, with the library's loss and gradients."""

        def processed(texts, sizes):
            images = [picture(*size) for size in sizes if size]
            given = {"text": ["".join(texts)], "images": [images] if images else None}
            if not images:
                return dict(ours.processor.tokenizer(given["text"], add_special_tokens=False, return_tensors="pt"))
            return dict(ours.processor(**given, add_special_tokens=False, return_tensors="pt"))

        plain, samples, total = self.plain.train(), [], 0
        plain.zero_grad()
        for row, sizes in enumerate(rows):
            texts = [f"{row}: {ours.marker if size else ''} is {'so ' * n}{row * 7}." for n, size in enumerate(sizes)]
            parts = [processed([text], [size]) for text, size in zip(texts, sizes, strict=True)]
            whole, lengths = processed(texts, sizes), [part["input_ids"].shape[1] for part in parts]
            ids = whole["input_ids"][0]
            labels = ids.roll(-1).where(ids.roll(-1) < 256, -100)
            logits = torch.cat([plain(**each, use_cache=False).logits[0] for each in (parts if packed else [whole])])
            total = total + F.cross_entropy(logits.float(), labels, reduction="sum")
            inputs = {"input": ids, **ours.token_inputs(ids.numpy(), [size for size in sizes if size])}
            if packed:
                inputs["document_ids"] = torch.arange(2).repeat_interleave(torch.tensor(lengths))
                inputs["positions"] = torch.cat([torch.arange(length) for length in lengths])
            pixels = {name: x for name, x in whole.items() if x.shape[:2] != (1, len(ids))}
            samples.append((inputs, pixels, labels))
        length = -(-max(len(labels) for *_, labels in samples) // 8) * 8

        def stacked(values, blank):
            return torch.stack([F.pad(x, (0, length - len(x)), value=blank) for x in values])

        inputs = {n: stacked((each[n] for each, *_ in samples), 2 * (n == "document_ids")) for n in samples[0][0]}
        labels = stacked((labels for *_, labels in samples), -100)
        (loss := total / (labels != -100).sum()).backward()
        gradients = {
            our_name(name): weight.grad.T if is_transposed(plain, name) else weight.grad
            for name, weight in plain.named_parameters()
            if weight.grad is not None
        }
        return (inputs | {"images": Images(pixels for _, pixels, _ in samples)}, labels), loss.item(), gradients

    def _scratch(self):
        """Each initial weight is finite, and a matrix has about the spread that the library gives it."""
        start = {"checkpoint.initial_load_path": None, "checkpoint.initial_load_in_hf": None}
        run = replace(self.runs[False], config=self._config(start))
        runner = engine.build_runner(run, dims := engine.join(run.config, Layout()))
        engine.fill_weights(run, runner.parts, dims.device, set())
        ours = named_parameters(runner.parts)
        for name, theirs in AutoModelForImageTextToText.from_config(self.plain.config).named_parameters():
            own = ours[our_name(name)]
            if not own.isfinite().all() or (own.numel() > 999 and abs(own.std() - theirs.std()) > 0.2 * theirs.std()):
                return f"{name} starts with a spread of {own.std():.3g}, not {theirs.std():.3g}"

    def _export(self):
        """The native class loads it whole, with the imported weights."""
        plan_model(self.imported).write(empty_folder(str(out := self.folder / "export")), 10**9)
        loaded, info = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
        if any(info.values()) or not (out / "processor_config.json").exists():
            return f"it loads with {info!s:.200}, or has no processor"
        for name, weight in self.plain.named_parameters():
            if not torch.equal(loaded.get_parameter(name), weight):
                return f"{name} is not the imported weight"

    def _bfloat16(self):
        """A step in mixed precision has about the same loss."""
        run = replace(self.runs[False], config=self._config({"training.mixed_precision_param": "bfloat16"}))
        error = errors_of(run, engine.join(run.config, Layout()), self.weights, self.records[False][:1])["loss 1"]
        return None if error < 0.02 else f"the loss differs by {error:.1e}"


def errors_of(run, dims, weights, records):
    """How far this rank's loss and shards of the gradients are from the records'. Lacking a gradient must agree too."""
    runner, same, errors = engine.build_runner(run, dims), first_names(run.blueprint), {}
    for name, weight in named_weights(runner.parts).items():
        copy_shard(weight, weights[name])
    gradients, info = engine.Gradients(runner.parts, run.blueprint, dims), runner.infos[0]
    for step, (batch, loss, expected) in enumerate(records, 1):
        share = split_rows(batch, len(batch[1]) // dims.size("batch"))[dims.index("batch")]
        errors[f"loss {step}"] = abs(float(runner.accumulate(share, step).loss) / loss - 1)
        gradients.finish()
        sizes = _sizes(expected, GRADIENT_FLOOR)
        for name, weight in named_parameters(runner.parts).items():
            key, own, weight.grad = f"{same[name]} in step {step}", weight.grad, None
            if same[name] not in expected:
                errors[key] = math.inf if own is not None and (info.encodes_images(name) or local(own).any()) else 0
            else:
                copy_shard(wanted := torch.empty_like(weight), expected[same[name]])
                errors[key] = math.inf if own is None else _relative(local(own), local(wanted), sizes[same[name]])
    return errors


def on_a_rank(runs, log):
    meshes = {}

    def compare(run, weights, records):
        dims = meshes.get(run.layout) or meshes.setdefault(run.layout, engine.join(run.config, run.layout))
        dist.all_gather_object(both := [None, None], errors_of(run, dims, weights, records))
        assert {f"{name} in step 1" for name in records[0][2]} <= both[0].keys() | both[1].keys()
        return worst({name: math.hypot(*(each.get(name, 0) for each in both)) for name in both[0] | both[1]})

    for key, task in runs.items():
        signal.alarm(PATIENCE)
        if (result := outcome(compare, *task)).startswith(("CRASH", "refused")):  # The other may be waiting.
            raise RunError(result)
        if dist.get_rank() == 0:
            write_log(log, *key, result)
