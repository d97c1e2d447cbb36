import os
import subprocess
import sys


def test_a_config_is_printed_as_utf8_in_any_locale(tmp_path):
    (tmp_path / "run.toml").write_text('[job]\ndescription = "Zoë"', encoding="utf-8")
    command = [sys.executable, "-m", "torchtitan_like", "config", tmp_path / "run.toml"]
    printed = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert "Zoë" in printed.stdout.decode()
