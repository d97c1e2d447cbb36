import pytest
import torch

from tests.distributed.layouts import SGD, assert_same, check_layouts
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer, load_config
from torchtitan_like.config import to_dict
from torchtitan_like.models.efficient.model import Efficient, EfficientArgs, find_repeats, hash_runs
from torchtitan_like.nn import KVCache, SequenceView

MODEL = {"model.name": "efficient", "model.args.ngram_slots": 101}


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Efficient(EfficientArgs(dim=16, n_layers=2, n_heads=2, vocab_size=4, ngram_slots=97))
    for parameter in model.parameters():  # Its own zeros would hide most of it.
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def search_for_repeat(document, longest):
    """The length of the longest ending that occurred before, and one more than the token that followed it last."""
    for length in range(min(longest, len(document)), 0, -1):
        for end in range(len(document) - 1, length - 1, -1):
            if document[end - length : end] == document[-length:]:
                return length, document[end] + 1
    return 0, 0


def test_repeats_are_those_that_a_plain_search_finds_within_each_document():
    tokens = torch.randint(4, (8, 60), generator=torch.Generator().manual_seed(0))
    document_ids = (torch.arange(60) // 25).expand(8, -1)
    hashes = hash_runs(tokens, 3, SequenceView(document_ids=document_ids))
    found = torch.stack(find_repeats(hashes, document_ids), dim=-1)
    expected = [[search_for_repeat(row[end // 25 * 25 : end + 1], 3) for end in range(60)] for row in tokens.tolist()]
    assert found.equal(torch.tensor(expected))
    assert found[..., 0].unique().tolist() == [0, 1, 2, 3]


@torch.no_grad()
def test_feeding_tokens_piece_by_piece_gives_the_same_logits_so_none_sees_the_future(model):
    tokens, cache = torch.randint(4, (2, 24)), KVCache()
    pieces = [model(piece, cache=cache) for piece in tokens.split([1, 1, 9, 1, 12], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens))


@torch.no_grad()
def test_a_packed_document_has_the_logits_that_it_has_alone(model):
    tokens, place = torch.randint(4, (2, 24)), torch.arange(24).expand(2, -1)
    alone = torch.cat([model(document) for document in tokens.split(12, dim=1)], dim=1)
    torch.testing.assert_close(model(tokens, positions=place % 12, document_ids=place // 12), alone)


def test_a_negative_order_is_refused():
    with pytest.raises(ValueError, match="repeat_order = -1 must be 0 or more"):
        EfficientArgs(repeat_order=-1).complete()


def test_the_shipped_recipe_learns_faster_than_a_llama(tmp_path):
    shipped, settings = to_dict(load_config("efficient")), {"training.steps": 30, "checkpoint.enable": False}
    own = {
        "model.name": "efficient",
        "model.base_args": shipped["model"]["base_args"],
        "optimizer": shipped["optimizer"],
    }
    recipe = tiny_config(tmp_path, settings | own, "recipe")
    llama = tiny_config(tmp_path, settings | {"optimizer.lr": 8e-3, "model.args.init_std": 0.08}, "llama")
    for config in (recipe, llama):
        Trainer(config).train()
    assert logged(recipe)[-1] < logged(llama)[-1] < logged(llama)[0]


def test_the_model_is_the_same_in_every_layout_with_document_masks(tmp_path):
    # The head starts at zero, and so do the layers' outputs: only the third step has gradients everywhere.
    settings = {**MODEL, **SGD, "optimizer.lr": 1.0, "training.steps": 4, "data.document_masking": True}
    layouts = ("dp_shard=2", "tp=2", "cp=2", "pp=2")
    assert_same(check_layouts(tmp_path, {layout: (layout, settings) for layout in layouts}))
