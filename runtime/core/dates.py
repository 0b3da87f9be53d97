"""Conversion of nanosecond timestamps to dates."""

from datetime import datetime, timedelta, timezone
from pathlib import Path

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# Unix times from 1973 onward. Smaller timestamps are offsets from the start of a recording.
WALL_CLOCK_RANGE_NS = range(10**17, 2**63)


def to_datetime(stamp_ns: int, is_live: bool = False) -> datetime | None:
    """Convert `stamp_ns` to a UTC datetime, or return None if it is not a wall-clock time.

    With `is_live`, timestamps from 1970 onward are accepted, since the system clock may be unset.
    """
    is_wall_clock = stamp_ns in WALL_CLOCK_RANGE_NS or (
        is_live and stamp_ns in range(WALL_CLOCK_RANGE_NS.stop)
    )
    return EPOCH + timedelta(microseconds=stamp_ns // 1000) if is_wall_clock else None


def add_timestamp_suffix(path: Path, timestamp: datetime) -> Path:
    """Append the UTC `timestamp` to the stem of `path`, as in `road-20270102T101500Z.mp4`."""
    return path.with_stem(f"{path.stem}-{timestamp:%Y%m%dT%H%M%SZ}")


def format_creation_time(stamp_ns: int) -> str:
    """Format `stamp_ns` as a video's `creation_time` tag.

    The current time is used if `stamp_ns` is not a wall-clock time.
    """
    return f"{to_datetime(stamp_ns) or datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}"
