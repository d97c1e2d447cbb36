import dataclasses
import sys
import textwrap

import pytest

from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import TrainSpec, experiments, get_train_spec, models, register_train_spec, train_spec

SPEC_SOURCE = """
from torchtitan_like import TrainSpec
def get_train_spec():
    return TrainSpec(model_cls=object, model_args={{{origin!r}: None}})
"""


@pytest.fixture
def places(tmp_path, monkeypatch):
    """Empty stand-ins for models/, experiments/ and site-packages, and a registry of the test's own."""
    monkeypatch.setattr(train_spec, "_registered", {})
    for name, package in {"models": models, "experiments": experiments}.items():
        (tmp_path / name).mkdir()
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / name)])
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def drop_in(folder, source):
    folder.mkdir()
    (folder / "__init__.py").write_text(source)


def test_the_fields_keep_their_order():
    assert [field.name for field in dataclasses.fields(TrainSpec)] == [
        "model_cls",
        "model_args",
        "parallelize_fn",
        "pipelining_fn",
        "build_optimizers_fn",
        "build_lr_schedulers_fn",
        "build_dataloader_fn",
        "build_tokenizer_fn",
        "build_loss_fn",
        "build_validator_fn",
        "build_metrics_processor_fn",
        "state_dict_adapter",
        "build_terms_fn",
        "build_args_fn",
        "build_image_processor_fn",
        "read_encoder_fn",
    ]


def test_registered_specs_beat_models_which_beat_experiments_which_beat_entry_points(places):
    drop_in(places / "installed", SPEC_SOURCE.format(origin="entry point"))
    (places / "installed-1.dist-info").mkdir()
    (places / "installed-1.dist-info" / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (places / "installed-1.dist-info" / "entry_points.txt").write_text(
        "[torchtitan_like.train_specs]\nrival = installed\n"
    )
    assert list(get_train_spec("rival").model_args) == ["entry point"]
    for folder in ("experiments", "models"):
        drop_in(places / folder / "rival", SPEC_SOURCE.format(origin=folder))
        sys.path_importer_cache.clear()
        assert list(get_train_spec("rival").model_args) == [folder]
    register_train_spec("rival", TrainSpec(object, {"registered": None}))
    assert list(get_train_spec("rival").model_args) == ["registered"]
    with pytest.raises(ValueError, match="already registered"):
        register_train_spec("rival", TrainSpec(object, {}))


def test_a_broken_model_shows_its_own_error_and_harms_no_other(places):
    drop_in(places / "models" / "broken", "import a_missing_library")
    assert "8B" in get_train_spec("llama3").model_args
    with pytest.raises(ModuleNotFoundError, match="a_missing_library"):
        get_train_spec("broken")


def test_an_unknown_name_gives_the_known_and_the_nearest():
    with pytest.raises(ValueError, match=r"\(.*llama3.*\); did you mean llama3\?"):
        get_train_spec("Lama3")


def test_a_spec_registered_from_an_outside_file_trains(places, cli):
    source = """
        from torch import nn
        from torchtitan_like import TrainSpec, register_train_spec

        class Table(nn.Embedding):
            def __init__(self, args):
                super().__init__(args["vocab_size"], args["vocab_size"])

            def init_weights(self, buffer_device=None):
                nn.init.zeros_(self.weight)

        register_train_spec("table", TrainSpec(model_cls=Table, model_args={"only": {"vocab_size": 0}}))
    """
    (places / "my model.py").write_text(textwrap.dedent(source))
    settings = {"model.args": None, "model.name": "table", "optimizer.lr": 0.5, "training.steps": 8}
    status, _, err = cli("train", tiny_file(places, settings), "--job.imports", places / "my model.py")
    assert status == 0, err
    losses = logged(tiny_config(places))
    assert losses[-1] < losses[0] - 2
