"""Classification of a rig's sources from their specs, without opening them."""

import re
from collections.abc import Iterator
from pathlib import Path

from duskfuse.runtime.cameras.rig import Rig


def iter_source_paths(rig: Rig) -> Iterator[Path]:
    """Yield the existing files and directories that the sources of `rig` refer to."""
    for camera in (rig.thermal, rig.visible):
        if path := find_source_path(camera.source, rig.directory):
            yield path


def find_source_path(source: str | None, base_directory: Path) -> Path | None:
    """Return the file or directory that `source` refers to, or None if there is none.

    `source` is relative to `base_directory`, and is tried with and then without its `#` suffix.
    """
    if not source or "://" in source:
        return None
    for path_text in (source, source.partition("#")[0]):
        path = base_directory / Path(path_text).expanduser()
        if path.is_file() or path.is_dir():
            return path
    return None


def has_only_recorded_sources(rig: Rig) -> bool:
    """Return whether each source of `rig` is a file, a directory or the demo."""
    demo_count = [rig.thermal.source, rig.visible.source].count("demo://")
    return demo_count + len(list(iter_source_paths(rig))) == 2


def has_live_source(rig: Rig) -> bool:
    """Return whether either source of `rig` is live, or is unset and will be discovered."""
    live_pattern = r"(?i)\s*(?!demo)\w+://|/dev/|\d+$"
    return any(
        not camera.source or re.match(live_pattern, camera.source)
        for camera in (rig.thermal, rig.visible)
    )
