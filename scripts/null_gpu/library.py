"""Building the stand-in for CUDA, and the environment in which a new process uses it."""

import importlib.util
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")
CHECKOUT = SOURCE.parents[2]
_TORCH_LIBRARIES = ("torch_cuda", "torch_cuda_linalg", "c10_cuda", "torch_python", "caffe2_nvrtc")
_CUDA_NAME = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|cusolver")


def environment(folder: Path) -> dict[str, str]:
    """`folder` gets the library, and caches of its own, since autotuning chooses blindly here."""
    folder = folder.resolve() / metadata.version("torch")
    library = folder / "libcuda.so.1"
    if not library.exists() or library.stat().st_mtime < SOURCE.stat().st_mtime:
        _build(library)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_HOME": str(folder),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHTITAN_LIKE_CACHE": str(folder / "cache"),
        "PYTORCH_ALLOC_CONF": "expandable_segments:False",  # They need the driver's virtual memory.
        "PYTHONPATH": os.pathsep.join([str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _build(library: Path) -> None:
    torch_folder = Path(str(importlib.util.find_spec("torch").origin)).parent
    runtime_headers = torch_folder.parent / "nvidia" / "cu13" / "include"
    if not runtime_headers.exists():
        sys.exit("error: the null GPU needs torch's build for CUDA 13, which `pip install torch==2.11.0` gives")
    library.parent.mkdir(parents=True, exist_ok=True)
    answers, others = library.with_name("driver.o"), library.with_name("others.c")
    compiler_headers = torch_folder.parent / "triton" / "backends" / "nvidia" / "include"
    includes = [f"-I{runtime_headers}", f"-I{compiler_headers}"]
    subprocess.run(["gcc", "-c", "-fPIC", "-Wall", *includes, SOURCE, "-o", answers], check=True)

    imported = _symbols("-Du", *(torch_folder / "lib" / f"lib{name}.so" for name in _TORCH_LIBRARIES))
    declared = set(re.findall(r"CUDAAPI (cu\w+)", (runtime_headers / "cuda.h").read_text()))  # Triton calls these.
    wanted = set(filter(_CUDA_NAME.match, imported)) | declared | {f"{name}_v2" for name in declared}
    missing = sorted(wanted - _symbols("--defined-only", answers))
    others.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in missing))
    link = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", answers, others, "-ldl", "-o", library]
    subprocess.run(link, check=True)
    library.with_suffix("").unlink(missing_ok=True)
    library.with_suffix("").symlink_to(library.name)


def _symbols(option: str, *files: Path) -> set[str]:
    listing = subprocess.run(["nm", "--just-symbols", option, *files], check=True, capture_output=True, text=True)
    return {line.partition("@")[0] for line in listing.stdout.splitlines()}
