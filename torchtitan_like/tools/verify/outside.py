"""The checks that leave the trainer: the spec's class in `transformers`, `eval`, and the export."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from torchtitan_like import engine
from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.adapter import exported_weights, stored_with
from torchtitan_like.model.info import ModelInfo, is_causal, required_inputs
from torchtitan_like.model.init import initialise
from torchtitan_like.model.names import named_weights
from torchtitan_like.model.probe_model import CPU_DEVICE
from torchtitan_like.nn import BatchTotal
from torchtitan_like.nn.kernels import on_cpu_tensors
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.store import Location
from torchtitan_like.step.batches import LOSS_KEYS, images_of, real_tokens
from torchtitan_like.step.objective.terms import MAIN, Term
from torchtitan_like.tools.evaluate import evaluate
from torchtitan_like.tools.export import plan_model
from torchtitan_like.tools.verify.files import path_of, read_batch
from torchtitan_like.tools.verify.findings import Findings, NotCheckedError
from torchtitan_like.tools.verify.plain_kernels import PlainKernels
from torchtitan_like.tools.verify.plain_terms import PlainObjective, cross_entropy
from torchtitan_like.tools.verify.reference import whole_model
from torchtitan_like.tools.verify.reshaping import unpacked
from torchtitan_like.tools.verify.runs import GRADIENT_FLOOR, _norm, _relative, _sizes
from torchtitan_like.trainer import Trainer


def _transformers() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise NotCheckedError("transformers is not installed")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _load(folder: Path, **options: Any) -> Any:
    table, library = json.loads((folder / "config.json").read_text()), _transformers()
    named = getattr(library, (table.get("architectures") or [""])[0], None)
    is_image_text = named and library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(named.config_class, None) is named
    usual = "AutoModelForImageTextToText" if is_image_text else "AutoModelForCausalLM"
    kind = next((name for name in table.get("auto_map", {}) if name.startswith("AutoModelFor")), usual)
    return getattr(library, kind).from_pretrained(folder, dtype=torch.float32, **options).eval()


def _examples(start: Path) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The first batch's tokens and labels, one example in a row. Rows with images stay whole, and bring those."""
    inputs, labels = batch = read_batch(start, 1)
    if images_of(inputs):
        others = inputs.keys() - {"input", "document_ids", "positions", *LOSS_KEYS}
        return inputs["input"], labels, {name: inputs[name] for name in others}
    inputs, labels = unpacked(batch, whole=())
    return inputs["input"], labels, {}


def _for_library(seen: dict[str, Any]) -> dict[str, Tensor]:
    """Returns what `_examples` has of images as a processor gives it."""
    return {name: x for name, x in seen.items() if name != "images"} | (seen["images"].joined() if seen else {})


def against_transformers(config: JobConfig, start: Path, folder: Path) -> Findings:
    """The first loss and gradients of the spec's model, without plugins, in the plain loop and in the library."""
    run = engine.resolve(config, 1)
    unsplit = engine.apply_plugins(run.config, run.spec, run.tokenizer, run.model_args, [])
    adapter, hf_config = _known_form(unsplit)
    model, (tokens, labels, seen) = whole_model(unsplit, {}).train(), _examples(start)
    initialise([model], unsplit.blueprint, config.training.seed, CPU_DEVICE)
    stored = load_file(path_of(start, "weights", 0))
    for name, weight in named_weights([model]).items():
        if name in stored and stored[name].shape == weight.shape:
            weight.detach().copy_(stored[name])

    # Of the terms inside blocks, the library has only the one that is taken over from it.
    has_their_term = bool(ModelInfo(model).of_type(BatchTotal))
    with on_cpu_tensors(PlainKernels()):
        losses = PlainObjective({MAIN: Term(cross_entropy)})(model, ({"input": tokens, **seen}, labels))
        torch.stack([value for name, (_, value) in losses.items() if name == "loss" or has_their_term]).sum().backward()

    def in_library(name: str, value: Any) -> Any:
        weights = {
            names[0]: value(x) if isinstance(x, torch.nn.Parameter) else x
            for x, names in exported_weights(model).items()
        }
        groups = dict.fromkeys(tuple(stored_with(adapter, name)) for name in weights)
        converted = [adapter.to_hf({name: weights[name].detach() for name in group}) for group in groups]
        (folder / name).mkdir()
        save_file({k: x.contiguous().clone() for part in converted for k, x in part.items()}, folder / name / _WEIGHTS)
        (folder / name / "config.json").write_text(json.dumps(hf_config))
        return _load(folder / name, attn_implementation="eager")

    theirs = in_library("weights", lambda p: p)
    mask = real_tokens(({"input": tokens}, labels), causal=True).long()
    options = {"output_router_logits": True} if has_their_term else {}
    output = theirs(input_ids=tokens, attention_mask=mask, use_cache=False, **options, **_for_library(seen))
    expected = {"loss": cross_entropy(output.logits, labels) / (labels != IGNORE_INDEX).sum()}
    total = expected["loss"]
    if has_their_term:
        expected["loss/balance"] = output.aux_loss
        total = total + theirs.config.get_text_config().router_aux_loss_coef * output.aux_loss
    total.backward()

    findings = Findings(against="transformers")
    for name, value in expected.items():
        findings.add("loss", _relative(losses[name][1].detach(), value.detach(), _norm(value.detach())), name)
    # The library renames and fuses weights as it loads them, so our gradients go the same way. It may add a constant.
    ours = in_library("gradients", lambda p: torch.zeros_like(p) if p.grad is None else p.grad).state_dict()
    offsets = in_library("zeros", torch.zeros_like).state_dict()
    gradients = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    frozen = not all(parameter.requires_grad for parameter in model.parameters())
    for name, size in _sizes(gradients, GRADIENT_FLOOR).items():
        own = ours[name] - offsets[name]
        if own.any() or not frozen:
            findings.add("gradients", _relative(own, gradients[name], size), name)
    return findings


_WEIGHTS = "model.safetensors"


def _known_form(unsplit: engine.UnsplitModel) -> tuple[Any, dict[str, Any]]:
    build, name = unsplit.spec.state_dict_adapter, unsplit.config.model.name
    is_for_it = build and getattr(build, "model_cls", unsplit.spec.model_cls) is unsplit.spec.model_cls
    if build is None or not (is_for_it and hasattr(build, "hf_config") and is_causal(unsplit.blueprint)):
        raise NotCheckedError(f"{name} has no class in transformers")
    adapter: Any = build(unsplit.model_args, None)
    try:
        own = adapter.hf_config()
    except ConfigError as error:
        raise NotCheckedError(f"transformers cannot express this model: {error}") from None
    length = {} if "transformers_version" in own else {"max_position_embeddings": unsplit.config.training.lengths[-1]}
    return adapter, length | own


class OwnFigures(Callback):
    """What the run itself gets at its end, with the weights that its validation sees."""

    def __init__(self, start: Path) -> None:
        self.tokens, self.labels, self.seen = _examples(start)
        self.validation_loss: float | None = None
        self.logits: Any = None

    def before_validation(self, trainer: TrainState) -> None:
        if not required_inputs(model := trainer.model_parts[0]):
            with trainer.runner.evaluating():
                self.logits = model(
                    self.tokens.to(trainer.device), **{n: x.to(trainer.device) for n, x in self.seen.items()}
                )

    def on_validation(self, trainer: TrainState, metrics: dict[str, float]) -> None:
        self.validation_loss = metrics.get("val_loss")

    def on_train_end(self, trainer: TrainState) -> None:
        if not trainer.config.validation.enable:
            self.before_validation(trainer)


def trained_briefly(config: JobConfig, start: Path) -> tuple[TrainedModel, OwnFigures]:
    Trainer(config, [figures := OwnFigures(start)]).train()
    return TrainedModel(config.job.dump_folder, imports=config.job.imports), figures


def against_eval(trained: TrainedModel, own: OwnFigures) -> Findings:
    if own.validation_loss is None:
        raise NotCheckedError("the run has no validation loss to compare with")
    findings = Findings(against="the run's own")
    findings.add("loss", abs(evaluate(trained)["loss"] / own.validation_loss - 1), "the validation loss")
    return findings


def against_export(trained: TrainedModel, own: OwnFigures, folder: Path) -> Findings:
    _transformers()
    if not isinstance(own.logits, Tensor):
        raise NotCheckedError("the model does not map tokens alone to logits")
    try:
        export = plan_model(trained)
    except ConfigError as error:
        raise NotCheckedError(f"export refuses this run: {error}") from None
    export.write(Location.at(folder), 10**10)
    with torch.no_grad():
        exported, seen = _load(folder, trust_remote_code=True), _for_library(own.seen)
        if seen and hasattr(exported.config, "auto_map"):  # With its own code, it takes each row's images apart.
            seen = own.seen | {"images": own.seen["images"].samples}
        theirs, ours = exported(own.tokens, **seen).logits, own.logits.cpu()
    findings = Findings(against="the run's own")
    findings.add("logits", _relative(theirs, ours, _norm(ours)), "the first batch's")
    if theirs.shape[:-1] == own.labels.shape and theirs.shape == ours.shape:
        actual, expected = (cross_entropy(logits, own.labels) for logits in (theirs, ours))
        findings.add("loss", _relative(actual, expected, _norm(expected)), "the first batch's loss")
    return findings
