import pytest

from tests.plugins.runs import StopAfter, train
from torchtitan_like.errors import RunError


def test_a_trainer_that_has_ended_refuses_to_train_again(tmp_path):
    trainer = train(tmp_path, {}, callbacks=[StopAfter(1)])
    trainer.stop_reason = None
    with pytest.raises(RunError, match="build a new one"):
        trainer.train()
    assert trainer.step == 1
