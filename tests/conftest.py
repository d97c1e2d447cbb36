import os
import sys

# Before torch is imported: test workers and their ranks share few cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHTITAN_LIKE_RETRY_SECONDS"] = "0"  # A test that waits out an outage raises it.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import pytest
from hypothesis import settings

from torchtitan_like.runtime.cores import share_cores

share_cores()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's caches."""
    os.environ["TORCHTITAN_LIKE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_exit_status():
    """A trainer that a signal has stopped sets that of its process."""
    yield
    if stopping := sys.modules.get("torchtitan_like.engine.stopping"):
        stopping.take_exit_status()


@pytest.fixture(autouse=True)
def own_process_group():
    """A trainer that needs FSDP in one process makes a group, beside which a later test could not plan."""
    from torch import distributed

    was_joined = distributed.is_initialized()
    yield
    if distributed.is_initialized() and not was_joined:
        distributed.destroy_process_group()


@pytest.fixture
def cli(capfd):
    """Run a command in this process: `status, out, err = cli("config", "debug")`."""
    from torchtitan_like.cli import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return (status, *capfd.readouterr())

    return run


@pytest.fixture(params=["torch", "c++"])
def either_way(request):
    """The test runs with torch's CPU kernels, and with ours."""
    from torchtitan_like.kernels.library import library
    from torchtitan_like.kernels.own import OwnKernels
    from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors

    if request.param == "c++" and library() is None:
        pytest.skip("needs a C++ compiler with OpenMP")
    with on_cpu_tensors(OwnKernels() if request.param == "c++" else CPUKernels()):
        yield
