"""Real-time infrared and visible image fusion."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from duskfuse.runtime.core.errors import (
    CudaError,
    DuskfuseError,
    GateError,
    InputError,
    UnavailableError,
)

if TYPE_CHECKING:
    from duskfuse.export.pytorch import export_module
    from duskfuse.runtime.cameras.preprocessing.gain import GainControl
    from duskfuse.runtime.core.frames import Frame, State
    from duskfuse.runtime.evaluation.metrics import score
    from duskfuse.runtime.fusion.fuser import Fuser
    from duskfuse.runtime.pipeline.pipeline import Pipeline
    from duskfuse.runtime.pipeline.stream import Stream
    from duskfuse.runtime.service.service import serve

# ONNX Runtime reads this on import. Without it, it stores a device ID and queues usage events for
# upload, even after `disable_telemetry_events()`.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "CudaError",
    "DuskfuseError",
    "Frame",
    "Fuser",
    "GainControl",
    "GateError",
    "InputError",
    "Pipeline",
    "State",
    "Stream",
    "UnavailableError",
    "export_module",
    "score",
    "serve",
]

# These names are imported lazily, so that `duskfuse --help` is fast and `Fuser` does not need PyAV.
_MODULES_BY_NAME = {
    "Fuser": "duskfuse.runtime.fusion.fuser",
    "GainControl": "duskfuse.runtime.cameras.preprocessing.gain",
    "Pipeline": "duskfuse.runtime.pipeline.pipeline",
    "serve": "duskfuse.runtime.service.service",
    "Stream": "duskfuse.runtime.pipeline.stream",
    "Frame": "duskfuse.runtime.core.frames",
    "State": "duskfuse.runtime.core.frames",
    "score": "duskfuse.runtime.evaluation.metrics",
    "export_module": "duskfuse.export.pytorch",
}


def __dir__() -> list[str]:
    return __all__


# `__getattr__` is hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'duskfuse' has no attribute {name!r}")
        return getattr(import_module(_MODULES_BY_NAME[name]), name)
