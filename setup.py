"""The build steps that pyproject.toml cannot express."""

from pathlib import Path

import setuptools
from setuptools.command.build_py import build_py


class BuildWithNamespaceEntry(build_py):
    """Installs `runtime.stream` with no `__init__.py`, which would hide a user's own `runtime/`."""

    def find_modules(self) -> list[tuple[str, str, str]]:
        return [entry for entry in super().find_modules() if entry[1] != "__init__"]


# Both of these builds would succeed, and silently omit the code.
if int(setuptools.__version__.split(".")[0]) < 61:
    raise SystemExit(
        f"pip is building with the system's setuptools {setuptools.__version__}, which is too old. "
        "Run `pip install --upgrade pip` in this environment, and then install again."
    )
if not Path("duskfuse/runtime").is_dir():
    raise SystemExit(
        "duskfuse/runtime is not a directory: this copy of the source has lost its symbolic links, "
        "as a ZIP archive can. Install from a git clone or a git URL."
    )
setuptools.setup(cmdclass={"build_py": BuildWithNamespaceEntry})
