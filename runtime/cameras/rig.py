"""Schema of the rig file: two cameras, their options and their alignment.

`docs/cameras.md` documents the keys.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SecretStr,
    StringConstraints,
    field_validator,
    model_validator,
)

from duskfuse.runtime.core.config import StrictConfig, read_toml, validate_config
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import resolve_builtin_name
from duskfuse.runtime.core.geometry import Orientation
from duskfuse.runtime.core.image_ops import Array, Size
from duskfuse.runtime.core.urls import get_password_from_env

RIG_FORMAT_VERSION = 1
# Name of the rig file inside a recording directory.
RIG_FILENAME = "rig.toml"
PARALLAX_ONLY_KEY = "alignment.parallax_px"

CaseInsensitive = BeforeValidator(
    lambda value: value.strip().lower() if isinstance(value, str) else value
)
StringAsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
NameString = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
PixelCoordinate = Annotated[float, Field(ge=-1e5, le=1e5)]
PaletteName = Literal[
    "auto", "white-hot", "red-hot", "ironbow", "ironblack", "arctic", "glowbow", "lava", "rainbow",
    "inferno", "magma", "plasma", "viridis", "hot", "jet", "turbo",
]  # fmt: skip
MatrixRow = tuple[float, float, float]
PixelOffset = Annotated[float, Field(ge=-2000, le=2000)]
# Disparity (x, y) of the nearest objects, in visible pixels. Positive is right and down.
ParallaxOffset = tuple[PixelOffset, PixelOffset]


class CameraConfig(StrictConfig):
    """Options that both cameras accept. This class is the schema of the `[rgb]` table."""

    source: Annotated[str, BeforeValidator(str)] | None = Field(default=None, repr=False)
    name: str | None = None
    user: str | None = None
    password: SecretStr | None = None
    password_env: str | None = None
    certificate: Path | None = None
    buffer_ms: float | None = Field(default=None, ge=50, le=10_000)
    pixel_format: (
        Annotated[Literal["y16", "grey", "yuyv", "uyvy", "nv12", "mjpeg"], CaseInsensitive] | None
    ) = None
    size_wh: tuple[PositiveInt, PositiveInt] | None = None
    fps: PositiveFloat | None = None
    delay_ms: float = Field(default=0, ge=-1000, le=1000)
    rotate: Literal[0, 90, 180, 270] = 0
    flip: Annotated[Literal["none", "horizontal", "vertical"], CaseInsensitive] = "none"
    masks: list[tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt]] = []
    # The size of the rotated frame for which `masks` are given.
    masks_size_wh: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def orientation(self) -> Orientation:
        """The values of `rotate` and `flip`."""
        return Orientation(self.rotate, self.flip)

    @property
    def has_orientation_or_masks(self) -> bool:
        """Whether `rotate`, `flip` or `masks` is set."""
        return bool(self.rotate or self.masks or self.flip != "none")

    def get_rotated_size(self, size: Size) -> Size:
        """Return the frame `size` after `rotate`. The function is its own inverse."""
        return self.orientation.get_rotated_size(size)

    def get_buffer_seconds(self, default_ms: float) -> float:
        """Return the maximum frame delay in seconds: `buffer_ms` if set, else `default_ms`."""
        return (self.buffer_ms or default_ms) / 1000

    def get_password(self) -> str | None:
        """Return the password from the variable `password_env`, else `password`, else None.

        Raises:
            InputError: `password_env` names an environment variable that is not set.
        """
        inline_password = self.password.get_secret_value() if self.password else None
        return get_password_from_env(self.password_env) or inline_password


class ThermalCameraConfig(CameraConfig):
    """Schema of the `[ir]` table, which adds the thermal-only options."""

    polarity: Annotated[Literal["white-hot", "black-hot"], CaseInsensitive] = "white-hot"
    palette: Annotated[PaletteName, CaseInsensitive] = "auto"
    telemetry: Annotated[Literal["auto", "top", "bottom", "none"], CaseInsensitive] = "auto"
    kelvin_per_count: PositiveFloat | None = None
    dead_pixels: list[tuple[NonNegativeInt, NonNegativeInt]] = []


class Lens(StrictConfig):
    """Intrinsics in OpenCV's pinhole or fisheye model. The fisheye model uses only `k1` to `k4`."""

    model: Annotated[Literal["pinhole", "fisheye"], CaseInsensitive] = "pinhole"
    focal_px: PositiveFloat | tuple[PositiveFloat, PositiveFloat]
    # The principal point defaults to the frame center.
    centre_px: tuple[float, float] | None = None
    k1: float = 0
    k2: float = 0
    k3: float = 0
    k4: float = 0
    k5: float = 0
    k6: float = 0
    p1: float = 0
    p2: float = 0


class Alignment(StrictConfig):
    """Schema of the `[alignment]` table.

    The homography `visible_from_thermal` maps undistorted thermal pixel coordinates to
    undistorted visible pixel coordinates.
    """

    visible_from_thermal: tuple[MatrixRow, MatrixRow, MatrixRow] = Field(alias="rgb_from_ir")
    thermal_size_wh: tuple[PositiveInt, PositiveInt] = Field(alias="ir_size_wh")
    visible_size_wh: tuple[PositiveInt, PositiveInt] = Field(alias="rgb_size_wh")
    thermal_lens: Lens | None = Field(default=None, alias="ir_lens")
    visible_lens: Lens | None = Field(default=None, alias="rgb_lens")
    error_px: float | None = None
    distance_m: PositiveFloat | None = None
    parallax_px: ParallaxOffset | None = None

    @field_validator("visible_from_thermal")
    @classmethod
    def _check_invertible(
        cls, matrix: tuple[MatrixRow, MatrixRow, MatrixRow]
    ) -> tuple[MatrixRow, MatrixRow, MatrixRow]:
        rank = np.linalg.matrix_rank(matrix)
        if rank < 3:
            raise ValueError(
                f"the matrix has no inverse (rank {rank}, expected 3); run `duskfuse align` again"
            )
        return matrix

    def to_toml_table(self) -> dict[str, Any]:
        """Return the non-default fields under their rig file keys."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Zone(StrictConfig):
    """An alarm zone: a `polygon` in a visible frame of `size_wh`, and its trigger conditions."""

    polygon: list[tuple[PixelCoordinate, PixelCoordinate]] = Field(min_length=3, max_length=200)
    size_wh: tuple[PositiveInt, PositiveInt] | None = None
    classes: Annotated[list[NameString], StringAsList] = Field(default=[], max_length=200)
    above_celsius: float | None = Field(default=None, gt=-273)

    @model_validator(mode="after")
    def _check_can_trigger(self) -> "Zone":
        if not self.classes and self.above_celsius is None:
            raise ValueError("the zone has no trigger condition; set classes or above_celsius")
        if np.linalg.matrix_rank(np.subtract(self.polygon, self.polygon[0])) < 2:
            raise ValueError("the polygon's vertices are collinear; move them to enclose an area")
        return self

    def get_normalized_polygon(self, default_size: Size) -> Array:
        """Return `polygon` in fractions of the frame. `default_size` replaces a missing size."""
        return np.add(self.polygon, 0.5) / (self.size_wh or default_size)


class Rig(StrictConfig):
    """Configuration of one thermal and one visible camera that view the same scene."""

    format: int = RIG_FORMAT_VERSION
    name: str = "rig"
    thermal: ThermalCameraConfig = Field(default=ThermalCameraConfig(), alias="ir")
    visible: CameraConfig = Field(default=CameraConfig(), alias="rgb")
    alignment: Alignment | None = None
    zones: dict[str, Zone] = Field(default={}, max_length=100)
    registered: bool | None = None
    max_skew_ms: PositiveFloat | None = None
    parallax_model: str = "builtin:parallax"
    # This field applies to rigs without an `alignment`: registered, or not aligned yet.
    parallax_px: ParallaxOffset | None = Field(default=None, alias="alignment.parallax_px")
    # Path of the file that defines this rig, and the key path of the rig's table in that file.
    _location: tuple[Path, tuple[str, ...]] | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _extract_standalone_parallax(cls, values: Any) -> Any:
        """Convert an `[alignment]` table with only `parallax_px` to the field `parallax_px`."""
        table = values.get("alignment") if isinstance(values, dict) else None
        if isinstance(table, dict) and table.keys() == {"parallax_px"}:
            return values | {"alignment": None, PARALLAX_ONLY_KEY: table["parallax_px"]}
        return values

    @classmethod
    def open(cls, rig: "str | Path | Rig | None") -> "Rig":
        """Load a rig.

        Args:
            rig: The path of a rig file or a recording directory, `SITE#NAME` for a rig in a site
                file, or `demo`. `#NAME` is optional if the site has only one rig.

        Returns:
            The validated rig. A `Rig` argument is returned unchanged, and None gives the default.

        Raises:
            InputError: The file is unreadable, invalid or of a newer format, or has no such rig.
        """
        if isinstance(rig, Rig) or rig is None:
            return rig or cls()
        if resolve_builtin_name(rig, ["demo"], RIG_FILENAME):
            return cls(
                name="demo",
                ir=ThermalCameraConfig(source="demo://"),
                rgb=CameraConfig(source="demo://"),
            )
        path, name = parse_rig_reference(rig)
        values = read_versioned_toml(path)
        rig_tables = values.get("rigs")
        if not isinstance(rig_tables, dict):
            if name:
                raise InputError(f"{path} is a rig file, not a site file. Remove #{name}.")
            return validate_config(cls, values, path).set_location(path)
        if not name and len(rig_tables) == 1:
            name = next(iter(rig_tables))
        if not isinstance(rig_tables.get(name), dict):
            raise InputError(
                f"Select a rig of the site as {path}#NAME. The rigs are {', '.join(rig_tables)}."
            )
        rig_table = {key: value for key, value in rig_tables[name].items() if key != "output"}
        return validate_config(cls, {"name": name} | rig_table, path).set_location(
            path, "rigs", name
        )

    def set_location(self, path: Path, *table_keys: str) -> "Rig":
        """Record that the table at `table_keys` in `path` defines this rig, and return `self`."""
        self._location = path, table_keys
        return self

    @property
    def file_path(self) -> Path | None:
        """The file that defines this rig, if any."""
        return self._location[0] if self._location else None

    @property
    def table_keys(self) -> tuple[str, ...]:
        """The key path of this rig's table in `file_path`. It is empty except in a site file."""
        return self._location[1] if self._location else ()

    @property
    def directory(self) -> Path:
        """The base directory of this rig's relative paths."""
        return self.file_path.parent if self.file_path else Path()

    def get_aligned_size(self, is_thermal: bool) -> Size | None:
        """Return the unrotated frame size at which a camera was aligned, or None if unaligned.

        `is_thermal` selects the camera.
        """
        if not self.alignment:
            return None
        if is_thermal:
            return self.thermal.get_rotated_size(self.alignment.thermal_size_wh)
        return self.visible.get_rotated_size(self.alignment.visible_size_wh)

    def with_default_mask_sizes(self, first_sizes: Mapping[str, Size]) -> "Rig":
        """Return a rig in which a missing `masks_size_wh` is the camera's entry in `first_sizes`.

        Its keys are "thermal" and "visible". A size that differs from the alignment's is ambiguous,
        and is not set.
        """
        cameras = {}
        for name, size in first_sizes.items():
            camera = getattr(self, name)
            aligned_size = getattr(self.alignment, f"{name}_size_wh", size)
            if camera.masks and not camera.masks_size_wh and size == aligned_size:
                cameras[name] = camera.model_copy(update={"masks_size_wh": size})
        return self.model_copy(update=cameras) if cameras else self

    def is_registered(self, is_live: bool, force_registered: bool) -> bool:
        """Return whether the two cameras' images are already registered and need no warp.

        A rig with an `alignment` is never registered. Otherwise `force_registered` overrides the
        `registered` key, which defaults to True for recorded input and to False if `is_live`.
        """
        is_configured = not is_live if self.registered is None else self.registered
        return not self.alignment and (force_registered or is_configured)


def parse_rig_reference(reference: str | Path) -> tuple[Path, str]:
    """Split `reference` (FILE, DIRECTORY or SITE#NAME) into a file path and a rig name or ""."""
    path = Path(reference)
    site_path, _, name = str(reference).rpartition("#")
    if site_path and not path.exists() and Path(site_path).is_file():
        return Path(site_path), name
    return path / RIG_FILENAME if path.is_dir() else path, ""


def read_versioned_toml(path: Path) -> dict[str, Any]:
    """Return the contents of the rig or site file at `path`.

    Raises:
        InputError: The file is unreadable or invalid, or `format` exceeds `RIG_FORMAT_VERSION`.
    """
    values = read_toml(path).unwrap()
    version = values.get("format")
    if isinstance(version, int) and version > RIG_FORMAT_VERSION:
        raise InputError(
            f"{path} has format = {version}; the latest supported rig format is "
            f"{RIG_FORMAT_VERSION}. Upgrade duskfuse."
        )
    return values
