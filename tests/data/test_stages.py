"""Each token of these corpora is another id, so a sample shows where it lies and whether it was seen."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.faults.test_divergence import Poison
from tests.tiny import logged, tiny_config
from torchtitan_like import Callback, Trainer, load_config
from torchtitan_like.checkpoint import open_checkpoint
from torchtitan_like.data import build_tokenizer
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.ordering import passes, unseen
from torchtitan_like.data.ordering.order import permute, unpermute
from torchtitan_like.data.saved_step import SavedStep
from torchtitan_like.errors import ConfigError

TOKENS = 600


def source(folder, number, **settings):
    path = folder / f"{'abc'[number]}.bin"
    if not path.exists():
        np.arange(number * TOKENS, (number + 1) * TOKENS, dtype=np.uint16).tofile(path)
    return {"path": str(path), "format": "uint16", **settings}


def staged(folder, run, settings=()):
    own = {"training.dataset_path": None, "data.sources": [source(folder, 0)], "training.seq_len": 4}
    own |= {"model.args.vocab_size": 3 * TOKENS, "model.args.dim": 8, "model.args.n_layers": 1}
    return tiny_config(folder, own | {"lr_scheduler.decay_ratio": 0.0, **dict(settings)}, run)


def branch(folder, parent):
    return {"checkpoint.initial_load_path": str(folder / parent), "checkpoint.initial_load_model_only": False}


def train(config, stop_at=None, callbacks=()):
    """What the model was given, by step."""
    taken = {}

    class Witness(Callback):
        def on_train_start(self, trainer):
            def note(_, args):
                taken[trainer.step] += args[0].tolist()

            trainer.model_parts[0].tok_embeddings.register_forward_pre_hook(note)

        def before_step(self, trainer):
            taken[trainer.step] = []

        def after_step(self, trainer, result):
            trainer.stop_reason = "asked" if trainer.step == stop_at else None

    Trainer(config, [Witness(), *callbacks]).train()
    return taken


def tokens_of(*runs):
    rows = [row for taken in runs for rows in taken.values() for row in rows]
    assert all(row == list(range(row[0], row[0] + len(row))) for row in rows)
    return [token for row in rows for token in row]


@given(st.integers(1, 2**40), st.integers(0, 2**63 - 1))
def test_the_order_can_be_undone(size, key):
    indices = sorted({0, size // 3, size - 1})
    assert unpermute(np.array([permute(index, size, key) for index in indices]), size, key).tolist() == indices


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    config = staged(tmp_path_factory.mktemp("route"), "run")
    return Corpus(config, build_tokenizer(config)).opened[0].training


@given(
    st.lists(st.tuples(st.integers(1, 30), st.sampled_from([None, 0, 1]), st.integers(1, 60)), min_size=2, max_size=5),
    st.sampled_from([7, 2**14]),
)
def test_text_repeats_only_when_no_unseen_stretch_is_long_enough(samples, legs, region):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unseen, "REGION_SAMPLES", region)
        patch.setattr(unseen, "MANY_REGIONS", 40)  # The shortest samples have more, and keep their counts.
        way = passes.SourceOrder("a", samples, 0, [passes.Segment(*leg) for leg in legs])
    seen, borders = np.zeros(TOKENS - 1, bool), range(0, TOKENS, region * legs[0][0])
    for count, seq_len in enumerate(seq_len for seq_len, _, many in legs for _ in range(many)):
        cut, number = way.at(count)
        first, *_ = tokens = cut.sample(number, False).tokens.tolist()
        assert tokens == list(range(first, first + seq_len + 1))
        if seen[first : first + seq_len].any():
            left = ("".join("x" if each else "." for each in part) for part in np.split(seen, borders))
            assert not any("." * seq_len in part for part in left)
            assert any(at <= count and length == seq_len for at, length in way.exhausted)
        seen[first : first + seq_len] = True


def test_a_branch_of_a_branch_changes_everything_and_repeats_nothing(tmp_path, cli):
    first = train(staged(tmp_path, "first", {"training.steps": 5}))
    sources = [source(tmp_path, 1, weight=1.0), source(tmp_path, 0, weight=2.0)]
    changes = {"training.seq_len": 8, "training.global_batch_size": 3, "data.sources": sources, "training.seed": 5}
    config = staged(tmp_path, "second", {"training.steps": 9, **changes, **branch(tmp_path, "first")})
    second = train(config, stop_at=7)
    shutil.rmtree(tmp_path / "first")
    second |= train(config)
    changes = {"training.seq_len": 6, "data.sources": [source(tmp_path, 1)], "checkpoint.last_save_model_only": True}
    length = {"training.steps": None, "training.tokens": 80 + 96 + 48}
    third = train(last := staged(tmp_path, "third", {**length, **changes, **branch(tmp_path, "second")}))

    assert [list(each) for each in (first, second, third)] == [[1, 2, 3, 4, 5], [6, 7, 8, 9], [10, 11]]
    assert len(set(tokens_of(first, second, third))) == logged(last, "tokens")[-1] == 224
    assert sum(token >= TOKENS for token in tokens_of(second)) == 32
    assert open_checkpoint(tmp_path / "second").read("optimizer/output.weight/step") == 9
    assert logged(last, "flops")[0] - logged(config, "flops")[-1] == np.diff(logged(last, "flops"))[0]
    for step in (2, 6, 9, 11):
        assert (
            json.loads(cli("peek", tmp_path / "third", "--step", step, "--json")[1])["inputs"]
            == (first | second | third)[step]
        )


def test_a_scheduled_change_is_the_same_run_as_a_branch(tmp_path, capsys):
    sources = [source(tmp_path, 0, weight=1.0), source(tmp_path, 1, weight=2.0)]
    common = {"data.sources": sources, "data.skip_steps": [2, 6], "training.steps": 8}
    schedule = {"training.seq_len_schedule": [{"step": 5, "seq_len": 64}]}
    scheduled = staged(tmp_path, "scheduled", common | schedule)
    taken = train(scheduled, stop_at=4) | train(scheduled, stop_at=6) | train(scheduled)
    said = capsys.readouterr().err
    train(parent := staged(tmp_path, "parent", common | {"training.steps": 4}))
    child = staged(tmp_path, "child", common | {"training.seq_len": 64} | branch(tmp_path, "parent"))
    assert train(child) == {step: taken[step] for step in range(5, 9)}
    for key in ("loss", "tokens", "flops"):
        assert logged(scheduled, key) == logged(parent, key) + logged(child, key)
    assert "b has no unseen sample of 64 tokens left at step" in said
    with pytest.raises(ConfigError, match="training.seq_len was 4, 64 from step 5|4 from step 1, 64 from step 5"):
        Trainer(staged(tmp_path, "scheduled", common | {"training.steps": 9}))


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_rollback_near_a_change_of_length_skips_the_bad_batch_and_repeats_nothing(tmp_path, cli, is_branch):
    settings, taken = {"training.steps": 14, "faults.max_rollbacks": 1, "faults.rise_steps": 3}, {}
    if is_branch:
        taken = train(staged(tmp_path, "parent", {"training.steps": 7}))
        settings |= {"training.seq_len": 6, **branch(tmp_path, "parent")}
    else:
        settings["training.seq_len_schedule"] = [{"step": 8, "seq_len": 6}]
    taken |= train(config := staged(tmp_path, "run", settings), stop_at=13, callbacks=[Poison({8})])
    taken |= train(config)
    assert open_checkpoint(tmp_path / "run").config.data.skip_steps == [*range(8 if is_branch else 6, 12)]
    assert len(set(tokens_of(taken))) == logged(config, "tokens")[-1] == 7 * 16 + 7 * 24
    for step in (6, 7, 8, 14):
        assert json.loads(cli("peek", tmp_path / "run", "--step", step, "--json")[1])["inputs"] == taken[step]


def test_peek_knows_where_the_data_started_over(tmp_path, cli):
    before = train(staged(tmp_path, "run"))
    after = train(staged(tmp_path, "run", {"training.steps": 5, "checkpoint.exclude_from_loading": ["dataloader"]}))
    assert after[4] == before[1]
    for step in (3, 4, 5):
        assert (
            json.loads(cli("peek", tmp_path / "run/config.toml", "--step", step, "--json")[1])["inputs"]
            == (before | after)[step]
        )


def test_what_a_branch_cannot_honour_is_refused(tmp_path):
    ramp = {"training.batch_size_schedule": [{"step": 2, "global_batch_size": 2}]}
    train(staged(tmp_path, "parent", ramp))
    on = {"training.steps": 5, **ramp, **branch(tmp_path, "parent")}
    with pytest.raises(ConfigError, match="batch_size_schedule overrules it"):
        Trainer(staged(tmp_path, "child", on | {"training.global_batch_size": 8}))
    np.arange(TOKENS + 9, dtype=np.uint16).tofile(tmp_path / "a.bin")
    with pytest.raises(ConfigError, match="cannot tell which text is unseen: the files or the tokenizer of a have"):
        Trainer(staged(tmp_path, "child", on))


def test_longer_samples_take_the_examples_that_were_left(tmp_path):
    examples = [{"prompt": "?", "completion": chr(65 + number) * (1 + number % 9)} for number in range(24)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, examples)))
    own = {"training.dataset_path": str(tmp_path / "chat.jsonl"), "training.steps": 6, "training.seq_len": 6}
    config = tiny_config(tmp_path, own | {"training.seq_len_schedule": [{"step": 3, "seq_len": 12}]})
    corpus = Corpus(config, build_tokenizer(config))
    assert sorted(corpus.sample(index).tokens[1] for index in range(24)) == list(range(65, 65 + 24))
    assert max(len(corpus.sample(index).tokens) for index in range(8)) <= 7


def test_the_way_of_a_run_that_the_first_release_saved_is_worked_out(tmp_path):
    sources = [source(tmp_path, 0, weight=1.0), source(tmp_path, 1, weight=2.0)]
    train(staged(tmp_path, "run", {"data.sources": sources, "data.skip_steps": [2]}))
    today = SavedStep.of(open_checkpoint(tmp_path / "run").run, load_config(), is_own=False)
    state = json.loads(json.dumps(today.state)) | {"version": 1}
    for was in state["past"]["sources"].values():
        del was["seq_len"], was["key"], was["legs"]
    assert today._replace(state=state).in_current_format().sources() == today.sources()


def test_a_later_launch_of_a_branch_does_not_pass_over_the_source_again(samples, monkeypatch):
    monkeypatch.setattr(unseen, "REGION_SAMPLES", 2)
    segments = [passes.Segment(4, 0, 50), passes.Segment(8, 0, 9)]
    expected = passes.SourceOrder("a", samples, 0, segments).exhausted
    monkeypatch.setattr(unseen.UnseenSamples, "_cut", None)
    monkeypatch.setattr(unseen, "lru_cache", lambda maxsize: lambda function: function)
    assert passes.SourceOrder("a", samples, 0, segments).exhausted == expected
