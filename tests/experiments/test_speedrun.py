import pytest
import torch

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer, load_config
from torchtitan_like.config import to_dict
from torchtitan_like.experiments.speedrun.model import Speedrun, SpeedrunArgs
from torchtitan_like.nn import KVCache

MODEL = {"model.name": "speedrun", "model.args.ngram_slots": 101}


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Speedrun(SpeedrunArgs(dim=16, n_layers=2, n_heads=2, vocab_size=20, ngram_slots=997))
    for parameter in model.parameters():  # Its own zeros would hide most of it.
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def test_feeding_tokens_piece_by_piece_gives_the_same_logits_so_none_sees_the_future(model):
    tokens, cache = torch.randint(20, (2, 12)), KVCache()
    with torch.no_grad():
        pieces = [model(piece, cache=cache) for piece in tokens.split([1, 1, 5, 1, 4], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens))


def test_an_n_gram_embedding_depends_on_the_last_four_tokens_in_their_order(model):
    first, same, other, swapped = model.ngrams(
        torch.tensor([[9, 1, 2, 3, 4], [8, 1, 2, 3, 4], [9, 7, 2, 3, 4], [9, 2, 1, 3, 4]])
    )[:, -1]
    assert first.equal(same) and not first.equal(other) and not first.equal(swapped)


def test_the_shipped_recipe_learns_faster_than_the_default_and_has_the_stated_length(tmp_path):
    shipped = load_config("speedrun")
    shipped.training.fill_in(data_ranks=1)
    assert shipped.training.samples_after(shipped.training.steps) * shipped.training.seq_len == 1_536_000

    settings = {"training.steps": 30, "checkpoint.enable": False}
    recipe = tiny_config(tmp_path, {**settings, **MODEL, "optimizer": to_dict(shipped)["optimizer"]}, "recipe")
    default = tiny_config(tmp_path, {**settings, "optimizer.lr": shipped.optimizer.lr}, "default")
    for config in (recipe, default):
        Trainer(config).train()
    assert logged(recipe)[-1] < logged(default)[-1] < logged(default)[0]


def test_the_model_is_the_same_in_every_layout_that_it_declares(tmp_path):
    # The head starts at zero, and so do the layers' outputs: only the third step has gradients everywhere.
    settings = {**MODEL, **SGD, "optimizer.lr": 1.0, "training.steps": 4}
    assert_same(check_layouts(tmp_path, {layout: (layout, settings) for layout in ("dp_shard=2", "tp=2", "pp=2")}))
