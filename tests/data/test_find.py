"""`peek --find`, against a search of the batches themselves."""

import json

import pytest

from tests.data.corpora import config_for, jsonl, loader_for, take, write
from torchtitan_like.config import to_toml


@pytest.mark.parametrize("stream", [False, True])
def test_find_gives_each_step_that_takes_any_of_a_text_with_its_file_and_line(tmp_path, cli, stream):
    lines = [f"some {'more ' * (number % 4)}words" for number in range(20)]
    lines[6], lines[13] = "a NEEDLE-IN-HAY here", "xy NEEDLE-IN-HAY"  # No other text has capitals.
    write(tmp_path / "data" / "a.jsonl", jsonl(lines))
    write(tmp_path / "data" / "b.txt", "\n".join(lines[:9]).encode())
    config = config_for(tmp_path, [{"path": tmp_path / "data", "stream": stream}], {"training.steps": 30})
    expected = set()
    for step, batch in enumerate(take([loader_for(config)], 30), 1):
        for row, (inputs, labels) in enumerate(zip(batch["input"], batch["labels"], strict=True), 1):
            text = "".join(map(chr, inputs + labels[-1:]))
            if 3 <= step <= 25 and any("A" <= letter <= "Z" for letter in text):
                expected.add((step, row, "NEEDLE-IN-HAY" in text))
    file = write(tmp_path / "run.toml", to_toml(config).encode())
    matches = json.loads(cli("peek", file, "--steps", "3:25", "--find", "NEEDLE-IN-HAY", "--json")[1])["matches"]
    assert {(each["step"], each["sample"], each["whole"]) for each in matches} == expected
    assert any(not each["whole"] for each in matches)
    places = {(each["path"].rpartition("/")[2], each["line"]) for each in matches}
    assert places == {("a.jsonl", 7), ("a.jsonl", 14), ("b.txt", 7)}
    assert cli("peek", file, "--steps", "9:3", "--find", "x")[0] == 2
