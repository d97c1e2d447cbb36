"""What we show to users, and write for them, imports only the names of docs/api.md."""

import ast
import re

import pytest

from scripts.api_reference import PACKAGE, public_paths
from scripts.doc_examples import CHECKOUT, PAGES, examples
from torchtitan_like import load_config
from torchtitan_like.tools.eject import assemble
from torchtitan_like.tools.new_model import write_model
from torchtitan_like.train_spec import shipped_families

RELEASED = """
    Callback ConfigError Plugin PluginConfigError Sharding StepResult Term TrainSpec Trainer Traits get_train_spec
    load_config register_plugin register_train_spec score tune
    checkpoint.open_checkpoint config.section.Section data.build_dataloader errors.ConfigError hub.TableAdapter
    metrics.log_text metrics.read_records models.llama3.model.Llama models.llama3.model.LlamaArgs
    optim.OptimizersContainer protocols.Batch protocols.IGNORE_INDEX snapshot.take_snapshot
    step.validation.build_validator tools.generate.Sampling tools.generate.generate tools.generate.load_model
    train_spec.train_spec_names
    nn.Attention nn.AuxiliaryLoss nn.BatchTotal nn.Block nn.Context nn.Decoder nn.DecoderArgs nn.Ends nn.ExtraInput
    nn.FeedForward nn.KVCache nn.Masking nn.MixtureOfExperts nn.RMSNorm nn.Rotary nn.Router nn.Sharding nn.rotate
    compat.TrainSpec compat.TransformerModelArgs compat.build_optimizers compat.parallelize_llama compat.pipeline_llm
    compat.register_train_spec
"""
"""What the docs and examples of earlier releases showed."""
NOT_NAMES = {f"{PACKAGE}.{name}" for name in ("train", "train_specs", "plugins")}  # A program, and entry-point groups.


def private_imports(source):
    nodes = list(ast.walk(ast.parse(source)))
    paths = {f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
    paths |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    return {path for path in paths if path.startswith(f"{PACKAGE}.")} - public_paths()


def test_a_private_import_would_be_noticed():
    source = f"from {PACKAGE} import Trainer\nfrom {PACKAGE}.runtime.store import Location"
    assert private_imports(source) == {f"{PACKAGE}.runtime.store.Location"}


def test_what_earlier_releases_showed_is_still_public():
    assert {f"{PACKAGE}.{name}" for name in RELEASED.split()} - public_paths() == set()


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_docs_show_only_public_names(page):
    for example in examples(page):
        if example.language == "python":
            assert private_imports(example.text) == set(), example
    in_prose = set(re.findall(rf"`({PACKAGE}(?:\.\w+)+)", page.read_text(encoding="utf-8")))
    assert in_prose - public_paths() - NOT_NAMES == set()


def test_the_examples_and_a_new_model_import_only_public_names(tmp_path):
    write_model("mine", tmp_path)
    for file in [*CHECKOUT.glob("examples/*.py"), *(tmp_path / "mine").glob("*.py")]:
        assert private_imports(file.read_text(encoding="utf-8")) == set(), file


@pytest.mark.parametrize("name", sorted({*shipped_families(), "diffusion", "speedrun"} - {"transformers"}))
def test_an_ejected_file_imports_only_public_names(name):
    assert private_imports(assemble(load_config({"model": {"name": name}}))) == set()
