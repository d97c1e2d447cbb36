"""A command line or config that was written against a release is still accepted."""

import pytest

from tests.release import settings
from tests.release.conftest import read
from torchtitan_like.config import load_config


def expect_none(differences):
    if differences := list(differences):
        pytest.fail(f"{len(differences)} differences from the release:\n  " + "\n  ".join(differences), pytrace=False)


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
