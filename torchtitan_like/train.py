"""`python -m torchtitan_like.train`, alone or under torchrun: the `train` command under torchtitan's name for it."""

import runpy
import sys

from torchtitan_like.launch.forks import serve_forks
from torchtitan_like.runtime.parent import fork_behind_proxy

if __name__ == "__main__":
    serve_forks()
    fork_behind_proxy()
    sys.argv[1:1] = ["train"]
    runpy.run_module("torchtitan_like", run_name="__main__")
