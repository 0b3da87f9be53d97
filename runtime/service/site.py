"""The schemas of a site file and of the options of `duskfuse stream`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from duskfuse.runtime.cameras.rig import (
    RIG_FORMAT_VERSION,
    CaseInsensitive,
    Rig,
    StringAsList,
    read_versioned_toml,
)
from duskfuse.runtime.core.config import StrictConfig, validate_config
from duskfuse.runtime.core.constants import (
    DEFAULT_DETECT_CONFIDENCE,
    DetectOn,
    FollowMode,
    PrecisionOption,
)
from duskfuse.runtime.inference.detection.class_names import is_class_names_file


def _join_list(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


Strength = Annotated[float, Field(ge=0, le=1)]
CommaJoined = BeforeValidator(_join_list)


class StreamOptions(StrictConfig):
    """The options that are passed to `Stream` as keywords."""

    model: str = "live"
    backend: Annotated[str, CaseInsensitive] = "auto"
    precision: Annotated[PrecisionOption, CaseInsensitive] = "auto"
    follow: Annotated[FollowMode, CaseInsensitive] = "faster"
    size: tuple[PositiveInt, PositiveInt] | None = Field(default=None, alias="size_wh")
    fps: PositiveFloat | None = None
    crop: bool = False
    tint: bool = False
    stamp: bool = False
    strength: Strength = 1.0
    detect: Path | None = None
    detect_names: Annotated[str, CommaJoined] | None = None
    detect_format: str | None = None
    detect_thermal: Path | None = None
    detect_thermal_names: Annotated[str, CommaJoined] | None = None
    detect_thermal_format: str | None = None
    detect_on: Annotated[DetectOn, CaseInsensitive] = "cameras"
    detect_confidence: float = Field(default=DEFAULT_DETECT_CONFIDENCE, gt=0, le=1)
    boxes: bool = False


class OutputConfig(StreamOptions):
    """A rig's `output` table: the stream options, and the destinations of frames and events."""

    out: Annotated[list[str], StringAsList] = Field(default=["web"], min_length=1, repr=False)
    out_password_env: str | None = None
    out_certificate: Path | None = None
    bitrate_kbps: PositiveInt | None = None
    segment_seconds: float | None = Field(default=None, ge=1)
    keep_gb: PositiveFloat | None = None
    events: Annotated[list[str], StringAsList] = Field(default=[], repr=False)
    events_password_env: str | None = None
    snapshots: Path | None = None
    snapshots_gb: PositiveFloat | None = None

    def to_stream_kwargs(self, base_directory: Path) -> dict[str, Any]:
        """Return the keywords of `Stream`, with detector paths resolved from `base_directory`."""
        options = {name: getattr(self, name) for name in StreamOptions.model_fields}
        for model_key in "detect", "detect_thermal":
            if model_path := options[model_key]:
                options[model_key] = base_directory / model_path.expanduser()
            names = options[f"{model_key}_names"]
            if names and is_class_names_file(names):
                options[f"{model_key}_names"] = base_directory / Path(names).expanduser()
        return options


class SiteRig(Rig):
    """A `rigs.NAME` table of a site file: the keys of a rig file, and an `output` table."""

    output: OutputConfig = OutputConfig()


class Site(StrictConfig):
    """A site file: the rigs of one process, and the address of its /healthz and /metrics."""

    format: int = RIG_FORMAT_VERSION
    monitor: Annotated[str, BeforeValidator(str)] | None = None
    rigs: dict[str, SiteRig] = Field(min_length=1)


def read_site(path: Path) -> Site:
    """Read the site file at `path`, or raise `InputError` if it is invalid.

    URLs and events identify a rig by name, so a rig whose `name` is missing or not unique is
    named after its table key.
    """
    site = validate_config(Site, read_versioned_toml(path), path)
    names = [rig.name if "name" in rig.model_fields_set else key for key, rig in site.rigs.items()]
    for (key, rig), name in zip(site.rigs.items(), names, strict=True):
        unique_name = name if names.count(name) == 1 else key
        site.rigs[key] = rig.model_copy(update={"name": unique_name})
        site.rigs[key].set_location(path, "rigs", key)
    return site
