"""Installs the test dependencies that come from NVIDIA's real Python bindings, without a GPU.

For each TensorRT release, this script records the bindings' classes, signatures and enums as JSON.
It also installs PyCUDA from conda-forge. Stub libraries satisfy the dynamic linker for both.

With a package name as its argument, it only prints the API description of that package.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

BINDINGS_DIRECTORY = Path(__file__).parents[2] / ".venv/test-dependencies/nvidia"
# The older bindings have no wheels for the project's Python version.
JETPACK_PYTHON = BINDINGS_DIRECTORY.parent / "ubuntu-22.04/bin/python"
# The pip requirement of each release.
TENSORRT_RELEASES = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "11.4": "tensorrt-cu12-bindings==11.4.0.*",
}
TENSORRT_LIBRARY_NAMES = "nvinfer", "nvinfer_plugin", "nvonnxparser", "nvparsers"
# Each symbol that the bindings import from those libraries contains one of these substrings.
TENSORRT_SYMBOL_SUBSTRINGS = (
    "_INTERNAL",
    "PluginRegistry",
    "NvOnnx",
    "NvInfer",
    "nvuffparser",
    "nvcaffeparser",
)


def run_command(*arguments, **options):
    """Run a command that must succeed, and return its standard output."""
    return subprocess.check_output(list(map(str, arguments)), text=True, **options)


def list_undefined_symbols(library_path):
    """Return the dynamic symbols that `library_path` imports, without their version suffixes."""
    lines = run_command("nm", "-Du", library_path).splitlines()
    return [line.split()[-1].split("@")[0] for line in lines]


def build_stub_library(path, symbols):
    """Compile a shared library at `path` in which each of `symbols` is a function returning 0."""
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in symbols)
    linker_flags = f"-Wl,--default-symver,-soname,{path.name}"
    run_command("gcc", "-shared", "-xc", "-", "-o", path, linker_flags, input=source)


def describe_member(member):
    """Return the docstring of `member`, which has its signatures, and whether it has a setter."""
    return {"doc": str(member.__doc__), "settable": bool(getattr(member, "fset", None))}


def print_api_description(package_name):
    """Print the version, names, enums and classes of the bindings `package_name` as JSON."""
    trt = import_module(package_name)
    api = {"version": trt.__version__, "names": dir(trt), "enums": {}, "classes": {}}
    for name, value in [*vars(trt).items(), ("Severity", trt.Logger.Severity)]:
        if hasattr(value, "__members__"):
            api["enums"][name] = {key: int(member) for key, member in value.__members__.items()}
        elif isinstance(value, type):
            api["classes"][name] = {key: describe_member(getattr(value, key)) for key in dir(value)}
    print(json.dumps(api))


def record_tensorrt_api(release, requirement):
    """Install the pip `requirement` temporarily, and save its API description for `release`."""
    major_version = release.split(".")[0]
    with tempfile.TemporaryDirectory() as directory:
        pip_options = "-q", "--no-deps", "-t", directory
        run_command(JETPACK_PYTHON, "-m", "pip", "install", *pip_options, requirement)
        extension_path = next(Path(directory).glob("*/tensorrt*.so"))
        symbols = [
            symbol
            for symbol in list_undefined_symbols(extension_path)
            if any(substring in symbol for substring in TENSORRT_SYMBOL_SUBSTRINGS)
        ]
        for name in TENSORRT_LIBRARY_NAMES:
            build_stub_library(Path(directory) / f"lib{name}.so.{major_version}", symbols)
        environment = os.environ | {"PYTHONPATH": directory, "LD_LIBRARY_PATH": directory}
        description = run_command(JETPACK_PYTHON, __file__, "tensorrt_bindings", env=environment)
    (BINDINGS_DIRECTORY / f"tensorrt-{release}.json").write_text(description)


def install_pycuda(prefix):
    """Install PyCUDA into the conda environment `prefix`, with a stub for cuRAND."""
    packages = "pycuda=2025.1.*=py314*", "libboost=1.88", "libboost-python=1.88=py314*", "libstdcxx"
    # `--no-deps` omits the CUDA toolkit, which takes gigabytes and is not used by the driver API.
    run_command(
        "micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "--no-deps", *packages
    )
    extension_path = next(prefix.glob("lib/python3.14/site-packages/pycuda/_driver*.so"))
    symbols = [name for name in list_undefined_symbols(extension_path) if name.startswith("cu")]
    build_stub_library(prefix / "lib/libcurand.so.10", symbols)


def install_bindings():
    """Record every TensorRT API and install PyCUDA. Existing downloads are not repeated."""
    BINDINGS_DIRECTORY.mkdir(exist_ok=True)
    for release, requirement in TENSORRT_RELEASES.items():
        if not (BINDINGS_DIRECTORY / f"tensorrt-{release}.json").exists():
            record_tensorrt_api(release, requirement)
    rtx_description = run_command(sys.executable, __file__, "tensorrt_rtx")
    (BINDINGS_DIRECTORY / "tensorrt-rtx.json").write_text(rtx_description)
    if not (BINDINGS_DIRECTORY / "pycuda/lib/libcurand.so.10").exists():
        install_pycuda(BINDINGS_DIRECTORY / "pycuda")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_api_description(sys.argv[1])
    else:
        install_bindings()
