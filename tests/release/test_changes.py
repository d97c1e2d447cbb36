"""A setting that came after a run was stored is no change to that run, also inside a list of tables."""

from torchtitan_like.checkpoint.changes import changed_settings
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.config import config_from_dict, to_dict


def test_keys_that_a_stored_source_or_group_lacks_have_their_defaults():
    stored = {"data": {"sources": [{"path": "corpus"}]}, "optimizer": {"groups": [{"pattern": "*", "lr": 0.1}]}}
    old, new = SavedState(step=1, config=stored), SavedState(step=1, config=to_dict(config_from_dict(stored)))
    assert len(new.config["data"]["sources"][0]) > 1
    assert changed_settings(old, new) == []

    new.config["data"]["sources"][0]["fim_rate"] = 0.5
    assert [change.split()[0] for change in changed_settings(old, new)] == ["data.sources"]
