"""A dozen unlike types, each on the axes where it is unlike the others. The script tries all on all."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.any_model.cases import read_log

OK = "^ok$"
EXPECTED = {
    "gpt2": {"tensor": OK, "export": OK},  # Transposed and fused linears, a table of positions, a tied head.
    "gemma2": {"context": OK, "pipeline": OK},  # A window, a scaled embedding, capped logits.
    # A router loss, experts that are stored singly, and scores that are changed in place.
    "mixtral": {"experts": OK, "pipeline": OK, "export": OK, "selective": OK},
    "gpt_oss": {"tensor": OK},  # Sinks.
    "phi3": {"tensor": "^refused: .*no module"},  # Fused linears that cannot be halved.
    "olmo2": {"tensor": OK},  # A norm across all heads.
    "granite": {"fsdp": OK, "scratch": OK},  # Scales around the head.
    "llama4_text": {"context": OK},  # Chunks that only its mask has.
    "lfm2": {"tensor": OK, "documents": "^refused: .*mixes positions", "context": "^refused: .*mixes positions"},
    "bloom": {"pipeline": OK, "documents": "^refused: .*its attention"},
    "bart": {"context": "^refused: .*position_ids"},
    "xlm": {"fsdp": OK, "pipeline": "^refused: .*cannot be cut"},
    "gemma4_text": {"context": OK, "pipeline": "^refused: .*cannot be cut"},  # An embedding for each layer.
    "emu3": {"export": OK},  # A text model whose own config the library would not load.
    "deepseek_v4": {"export": OK, "pipeline": OK},  # A table of integers, and four residual streams.
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out, script = tmp_path_factory.mktemp("matrix"), Path(__file__).parents[2] / "scripts" / "transformers_matrix.py"
    kinds = [f"{kind}:{','.join(checks)}" for kind, checks in EXPECTED.items()]
    done = subprocess.run([sys.executable, script, "--out", out, *kinds], capture_output=True, text=True)
    assert "types in `transformers`" in done.stdout, done.stderr
    return read_log(out / "results.jsonl")


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_type_matches_transformers_and_one_process_or_is_refused(results, kind):
    assert [result for result in results[kind].values() if not result.startswith(("ok", "refused"))] == []
    for check, pattern in {"one process": OK, **EXPECTED[kind]}.items():
        assert re.search(pattern, results[kind][check]), check
