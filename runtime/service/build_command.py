"""The implementation of `duskfuse build`."""

from contextlib import closing
from pathlib import Path
from typing import Any, cast

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import check_output_path, write_atomic
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.pipeline.stream import Stream
from duskfuse.runtime.service.profiling import iter_fused_frames

DEFAULT_ENGINE_SIZE_WH = 640, 512


def build_fuser_engine(
    output_path: Path | None, overwrite: bool, size: Size | None, **fuser_options: Any
) -> str:
    """Build and cache the engine of `Fuser(**fuser_options)`, and return a summary line.

    Args:
        output_path: A file that also receives the serialized engine.
        overwrite: Whether to replace an existing file at `output_path`.
        size: The frame size (width, height), or None for `DEFAULT_ENGINE_SIZE_WH`.

    Raises:
        GateError: The engine fails the accuracy check.
    """
    if output_path:
        check_output_path(output_path, overwrite)
    fuser = Fuser(**fuser_options)
    width, height = size or DEFAULT_ENGINE_SIZE_WH
    backend = cast(Any, fuser.prepare_backend((width, height)))
    if output_path:
        write_atomic(output_path, backend.engine.plan)
    return f"{fuser} passed the accuracy check and is cached for {width}x{height}"


def build_stream_engine(**stream_options: Any) -> str:
    """Build and cache the engine of `Stream(**stream_options)`, and return a summary line.

    The engine depends on the cameras, so the stream runs until its first fused frame.

    Raises:
        InputError: The stream produces no fused frame.
    """
    with Stream(**stream_options) as stream, closing(iter_fused_frames(stream)) as frames:
        stream.pipeline.enable_yuv_output()
        if not next(frames, None):
            raise InputError(
                "The stream ended without a fused frame. "
                "Check both cameras, and run `duskfuse align`."
            )
        return f"{stream.pipeline.runner} passed the accuracy check and is cached for this stream"
