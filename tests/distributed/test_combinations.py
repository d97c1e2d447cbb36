from scripts import combinations

DRAWS = [1, 46, 189]


def test_features_drawn_together_train_as_one_unbroken_process_does(tmp_path):
    verdicts = combinations.check(DRAWS, tmp_path)
    assert len(verdicts) == len(DRAWS)
    assert all(verdict.startswith(("identical", "matches")) for verdict in verdicts.values()), verdicts
