"""Choices, defaults and limits of the CLI. This module must not import slow-loading packages."""

from typing import Literal, get_args

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
PrecisionOption = Literal["auto", Precision]
BackendOption = Literal["auto", "onnxruntime", "tensorrt", "tensorrt-rtx", "torch"]

DetectOn = Literal["cameras", "fused", "thermal", "visible"]
FollowMode = Literal["faster", "visible", "thermal"]

MIN_FPS = 1e-6  # About one frame in twelve days.

DEFAULT_DETECT_CONFIDENCE = 0.5

# Selects a built-in resource even if the working directory has an entry of the same name.
BUILTIN_PREFIX = "builtin:"
DEFAULT_MODEL = f"{BUILTIN_PREFIX}live"

# Limits of the accuracy check: the PSNR of the worst frame, and the error of the worst block in
# gray levels. cmake/CMakeLists.txt parses these two lines, so keep the form `NAME = value`.
MIN_PSNR_DB = 40.0
MAX_BLOCK_ERROR = 12.0
