import json

import numpy as np
import pytest
from scipy import optimize, stats

from tests.tiny import tiny_config
from tests.tools.test_average import BlowUp, train
from torchtitan_like.config import to_toml
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.tools.estimates import PowerLaw
from torchtitan_like.tools.plot import draw

PLAIN, FASTER = [2.50, 2.61, 2.43], [2.41, 2.49, 2.36]


def write_runs(folder, name, losses, settings=(), flops=1e9, seeds=range(9), steps=100):
    """Runs as the trainer leaves them, in which the loss falls by 1 from step 50 to step 100."""
    runs = []
    for seed, loss in zip(seeds, losses, strict=False):
        own = {"training.seed": seed, "training.steps": steps, "checkpoint.interval": seed + 1, **dict(settings)}
        runs.append(run := folder / f"{name}-{seed}")
        run.mkdir()
        (run / "config.toml").write_text(to_toml(tiny_config(folder, own, run.name)))
        records = [
            {"step": 50 * n, "loss": (loss or 0) + 2 - n, "tokens": 640 * n, "flops": flops * n / 2, "step_seconds": n}
            for n in (1, 2)
        ]
        (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, [*records, {"step": 100, "val_loss": loss}])))
    return runs


def test_groups_get_their_settings_means_and_a_paired_interval(tmp_path, cli):
    plain, faster = write_runs(tmp_path, "a", PLAIN), write_runs(tmp_path, "b", FASTER, {"optimizer.lr": 0.01})
    status, out, err = cli("compare", plain[0], *faster[::-1], *plain, "--json")
    report = json.loads(out)
    assert (status, err, report["metric"]) == (0, "", "val_loss")
    assert [group["settings"] for group in report["groups"]] == [{"optimizer.lr": 8e-4}, {"optimizer.lr": 0.01}]
    for group, losses in zip(report["groups"], (PLAIN, FASTER), strict=True):
        assert [group["mean"], group["std"]] == pytest.approx([np.mean(losses), np.std(losses, ddof=1)])
    (found,) = report["differences"]
    assert found["pairs"] == 3 and found["interval"] == pytest.approx(
        stats.ttest_rel(FASTER, PLAIN).confidence_interval()
    )
    text = cli("compare", *plain, *faster)[1]
    assert "optimizer.lr" in text and "-0.0933" in text and "3 paired seeds" in text
    assert len(json.loads(cli("compare", plain[0], faster[1], "--ignore", "optimizer", "--json")[1])["groups"]) == 1


def test_groups_without_common_seeds_get_welchs_interval(tmp_path, cli):
    runs = write_runs(tmp_path, "a", PLAIN) + write_runs(tmp_path, "b", FASTER[:2], {"plugins.ema": {}}, seeds=(5, 6))
    (found,) = json.loads(cli("compare", *runs, "--json")[1])["differences"]
    expected = stats.ttest_ind(FASTER[:2], PLAIN, equal_var=False).confidence_interval()
    assert found["pairs"] == 0 and found["interval"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"flops": 1.2e9}, "budgets are unequal"),
        ({"steps": 200}, "from step 100 of 200"),
        ({"losses": [2.4, None]}, "b-1 has diverged"),
        ({"settings": {"model.tokenizer": "gpt2"}}, "model.tokenizer differs"),
    ],
)
def test_an_unfair_comparison_gets_a_warning(tmp_path, cli, other, warning):
    other = {"losses": FASTER, "settings": {"optimizer.lr": 0.01}} | other
    status, out, err = cli("compare", *write_runs(tmp_path, "a", PLAIN), *write_runs(tmp_path, "b", **other))
    assert (
        status == 0 and warning in err and ("paired" in out) == ("losses" not in other or None not in other["losses"])
    )


def test_a_seed_that_rolled_back_stays_in_its_group_and_one_that_blew_up_leaves_it_without_a_mean(tmp_path, cli):
    def compared(*names):
        status, out, err = cli("compare", *(tmp_path / name for name in names), "--json")
        (group,) = json.loads(out)["groups"]
        return status, group["mean"] is not None, "has diverged" in err

    settings = {"faults.max_rollbacks": 1}
    train(tmp_path, "calm", settings)
    train(tmp_path, "saved", settings | {"training.seed": 1}, [BlowUp(3)])
    assert (tmp_path / "saved/checkpoint/rollbacks.json").exists() and compared("calm", "saved") == (0, True, False)
    with pytest.raises(RunError, match="diverged"):
        train(tmp_path, "lost", callbacks=[BlowUp(3)])
    assert compared("lost") == (0, False, True)


MIX = {"training.dataset_path": None, "data.sources": [{"path": "a", "weight": 1.0}, {"path": "b", "weight": 1.0}]}


@pytest.mark.parametrize(
    ("both", "second", "warns"),
    [
        ({}, {"training.dataset_path": "other.txt"}, True),
        ({"validation.dataset_path": "held.txt"}, {"training.dataset_path": "other.txt"}, False),
        (MIX, {"data.sources": [{"path": "a", "weight": 3.0}, {"path": "b", "weight": 1.0}]}, False),
        (MIX, {"data.sources": [{"path": "a"}]}, True),
        ({"validation.steps": 2}, {"training.global_batch_size": 8}, True),
        ({}, {"training.global_batch_size": 8}, False),
        ({}, {"training.seq_len": 8}, True),
    ],
)
def test_losses_on_other_text_get_a_warning(tmp_path, cli, both, second, warns):
    runs = write_runs(tmp_path, "a", [2.0], both) + write_runs(tmp_path, "b", [2.1], both | second)
    status, _, err = cli("compare", *runs)
    assert status == 0 and (f"{next(iter(second))} differs, so val_loss" in err) == warns


def test_runs_that_differ_in_the_sources_weights_are_named_by_them(tmp_path, cli):
    heavier = MIX | {"data.sources": [{"path": "a", "weight": 3.0}, {"path": "b", "weight": 0.5}]}
    runs = write_runs(tmp_path, "000", [2.0], MIX) + write_runs(tmp_path, "001", [1.9], heavier)
    names = [group["name"] for group in json.loads(cli("compare", *runs, "--json")[1])["groups"]]
    assert names == ["a = 1.0, b = 1.0", "a = 3.0, b = 0.5"]


def test_an_unknown_metric_or_setting_is_refused(tmp_path, cli):
    runs = write_runs(tmp_path, "a", PLAIN)
    for command in (["compare"], ["plot", "-o", tmp_path / "plot.png"]):
        status, _, err = cli(*command, *runs, "--metric", "val_los")
        assert status == 2 and "did you mean val_loss?" in err
    assert cli("compare", *runs, "--ignore", "optimizer.lrr")[0] == 2


@pytest.mark.parametrize(("x", "places"), [("flops", [5e8, 1e9]), ("time", [1, 101]), ("step", [50, 100])])
def test_a_group_is_drawn_as_its_mean_inside_a_band(tmp_path, x, places):
    runs = write_runs(tmp_path, "a", PLAIN) + write_runs(tmp_path, "b", FASTER, {"optimizer.lr": 0.01})
    loss, validation = draw(runs, x, ["loss", "val_loss"]).axes
    assert [text.get_text() for text in loss.get_legend().get_texts()] == [
        "lr = 0.0008 (3 seeds)",
        "lr = 0.01 (3 seeds)",
    ]
    assert loss.lines[1].get_xydata().T.ravel().tolist() == pytest.approx([*places, 3.42, 2.42])
    assert sorted(set(loss.collections[1].get_paths()[0].vertices[:, 1])) == pytest.approx([2.36, 2.49, 3.36, 3.49])
    assert validation.lines[1].get_xydata().ravel().tolist() == pytest.approx([places[1], 2.42])


def law(flops, floor=1.7, scale=0.9, exponent=0.2):
    return floor + scale * (flops / 1e15) ** -exponent


def test_the_law_is_the_least_squares_one_and_its_interval_holds_the_truth_as_often_as_it_says():
    sizes, draw = 1e15 / 2.0 ** np.arange(7), np.random.default_rng(0)
    hits = 0
    for _ in range(300):
        losses = law(sizes) + draw.normal(0, 0.004, 7)
        fitted = PowerLaw.fit({size: [loss] for size, loss in zip(sizes, losses, strict=True)})
        low, high = fitted.interval(4e15)
        hits += low < law(4e15) + draw.normal(0, 0.004) < high
    assert 0.91 < hits / 300 < 0.985
    assert fitted(4e15) == pytest.approx(law(4e15, *optimize.curve_fit(law, sizes, losses, [1, 1, 0.3])[0]), abs=5e-4)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({1: [4], 2: [3], 4: [2.5]}, "has 3"),
        ({1: [4], 2: [3], 4: [2.5], 4.1: [2.4]}, "has 3"),
        ({1: [1], 2: [2], 4: [3], 8: [4]}, "does not fall"),
    ],
)
def test_too_few_sizes_or_a_rising_loss_are_not_fitted(losses, message):
    with pytest.raises(ConfigError, match=message):
        PowerLaw.fit(losses)
