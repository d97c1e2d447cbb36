import json
from pathlib import Path

import pytest

from tests.data.corpora import loader_for, take
from tests.data.first_rules import CASES, config_of, hashed
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.stored_run import StoredRun

RECORDED = json.loads(Path(__file__).with_name("first_rules.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_run_of_the_release_keeps_its_batches_through_two_resumes_and_says_so(tmp_path, capsys, case):
    config, state, batches = config_of(case, tmp_path), RECORDED[case]["state"], []
    for steps in (1, 2):
        saved = SavedState(step=state["steps"], config=config.model_dump(mode="json"), dataloader=state)
        config.attach(stored_run=StoredRun(own_checkpoint=saved, data_checkpoint=saved))
        loader = loader_for(config)
        loader.load_state_dict(state)
        batches += take([loader], steps)
        state = loader.state_dict()
        assert "is read as release 0.1.0 did" in capsys.readouterr().err
    assert hashed(batches) == RECORDED[case]["batches"]


def test_a_state_of_the_release_also_loads_into_a_loader_that_was_built_without_it(tmp_path):
    loader = loader_for(config_of("splits", tmp_path))
    assert loader.corpus.opened[0].training.tokens == 80
    loader.load_state_dict(RECORDED["splits"]["state"])
    assert hashed(take([loader], 3)) == RECORDED["splits"]["batches"]
