"""A program, command line or config written against a release is still accepted."""

import inspect
import re

import pytest

from tests.release import names, runs, settings
from tests.release.conftest import read
from torchtitan_like.config import load_config

# Never documented, and of use to no program: what the engine once put in the place of a model's methods, and the
# keywords of two records inside the planner.
INSIDES = (
    r"torchtitan_like\.(parallel\.(stage\.Stage\.(forward|head)|tensor\.GatheringHead):|"
    r"tools\.plan\.split\.(Split|Unit):.*(anatomy|costs|thinning|kept_share))"
)


def expect_none(differences):
    if differences := list(differences):
        pytest.fail(f"{len(differences)} differences from the release:\n  " + "\n  ".join(differences), pytrace=False)


def test_every_name_resolves_and_every_call_binds(release):
    found = names.differences((release / "names.txt").read_text(encoding="utf-8"))
    expect_none(line for line in found if not re.match(INSIDES, line))


def test_a_built_trainer_has_its_attributes(release, stored):
    trainer = runs.built_trainer("dense.toml")
    expect_none(f"Trainer.{name}: is gone" for name in read(release)["trainer"] if not hasattr(trainer, name))


def test_every_command_takes_its_flags_with_the_same_defaults(release):
    expect_none(settings.command_differences(read(release, "commands")))


def test_every_key_takes_its_values_and_has_the_same_default(release):
    expect_none(settings.key_differences(read(release, "keys")))


def test_plugins_and_sweep_files_keep_their_keys(release):
    expect_none(settings.table_differences(read(release, "tables")))


def test_every_flavor_is_the_same_model(release):
    expect_none(settings.flavor_differences(read(release, "flavors")))


def test_every_shipped_config_loads_by_its_name(release):
    for name in read(release)["shipped"]:
        load_config(name)


@pytest.mark.parametrize(
    ("old", "new", "faults"),
    [
        (lambda a, b=1: 0, lambda a, b=2, c=3, *, d=4: 0, []),
        (lambda a, *, b: 0, lambda a=1, b=2: 0, []),
        (lambda a, /: 0, lambda b: 0, []),
        (lambda a, b=1: 0, lambda *args, **kwargs: 0, []),
        (lambda a: 0, lambda b: 0, ["has lost the parameter a", "requires b"]),
        (lambda a: 0, lambda a, /: 0, ["has lost the parameter a"]),
        (lambda a, b=1: 0, lambda a, **kwargs: 0, ["has lost the parameter b"]),
        (lambda a, b=1: 0, lambda a, c=1, b=1: 0, ["does not take b at position 2"]),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, ["does not take b at position 2"]),
        (lambda a, b=1: 0, lambda a, b: 0, ["requires b"]),
        (lambda a, **kwargs: 0, lambda a: 0, ["has lost **kwargs"]),
    ],
)
def test_a_signature_may_only_grow(old, new, faults):
    assert list(names.call_faults(inspect.signature(old), inspect.signature(new))) == faults
