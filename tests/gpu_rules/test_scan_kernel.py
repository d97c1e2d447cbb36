"""The Triton kernel's arithmetic, in Triton's interpreter. That is wrong in bfloat16, so this is float32."""

import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from packaging.version import Version

from torchtitan_like.nn.scan import scan_by_chunk

pytest.importorskip("triton", reason="it comes with torch's CUDA build")
pytestmark = pytest.mark.skipif(Version(numpy.__version__) >= Version("2.4"), reason="the interpreter fails with it")


def compare():
    from torchtitan_like.kernels.scan import scan_at_once

    decay, (write, read), values = torch.rand(3, 2, 1, 1), torch.randn(2, 3, 2, 16, 32) / 6, torch.randn(3, 2, 16, 64)
    extra, first = torch.randn(3, 2, 32, 64), torch.randn(2, 32, 64)
    for others in [(read, None, first, False), (None, None, None, False), (read, extra, None, True)]:
        found, expected = (scan(decay, write, values, *others) for scan in (scan_at_once, scan_by_chunk))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_one_kernel_gives_what_the_loop_does(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    program = f"from {__name__} import compare; compare()"  # A new interpreter: Triton reads the variable on import.
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
