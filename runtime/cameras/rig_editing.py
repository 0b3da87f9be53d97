"""Editing keys of a rig file while preserving its other keys, comments and formatting."""

import codecs
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from duskfuse.runtime.cameras.rig import RIG_FILENAME, RIG_FORMAT_VERSION, Alignment, Rig, Zone
from duskfuse.runtime.cameras.sources.source_spec import find_source_path
from duskfuse.runtime.core.config import read_toml
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import find_unused_path, write_atomic

# Maps a key path (a dotted string or a tuple of keys) to its new value. None removes the key.
RigChanges = Mapping[Any, Any]

ALIGNMENT_KEYS = [field.alias or name for name, field in Alignment.model_fields.items()]


def make_alignment_changes(alignment: Alignment) -> dict[str, Any]:
    """Return the `RigChanges` that replace the `[alignment]` table with `alignment`."""
    table = alignment.to_toml_table()
    return {f"alignment.{key}": table.get(key) for key in ALIGNMENT_KEYS}


def make_zone_changes(name: str, zone: Zone | None) -> RigChanges:
    """Return the changes that set the zone `name` to `zone`, or remove it if `zone` is None."""
    if not zone:
        return {("zones", name): None}
    table = zone.model_dump(mode="json", exclude_defaults=True)
    table["polygon"] = [[round(x), round(y)] for x, y in zone.polygon]
    return {("zones", name, key): table.get(key) for key in Zone.model_fields}


def save_rig_changes(rig: Rig, changes: RigChanges) -> Path:
    """Write `changes` to the file of `rig` with `update_rig_file`, and return the file's path.

    If `rig` has no file, create one in the working directory and record it as the rig's location.
    """
    path = rig.file_path or find_unused_path(Path(RIG_FILENAME)).resolve()
    update_rig_file(path, changes, rig.table_keys)
    rig.set_location(path, *rig.table_keys)
    return path


def update_rig_file(path: Path, changes: RigChanges, table_keys: Sequence[str] = ()) -> None:
    """Apply `changes` to a rig or site file, preserving comments and line endings.

    Args:
        path: The file, which is created if it does not exist.
        changes: The new values, with key paths relative to `table_keys`.
        table_keys: The key path of the rig's table in a site file.

    Raises:
        InputError: The file is invalid TOML, or the edit would alter other keys.
    """
    if path.exists():
        document = read_toml(path)
    else:
        document = tomlkit.document()
        document.add("format", RIG_FORMAT_VERSION)  # type: ignore[arg-type]
    _write_text(path, _apply_changes(document, changes, table_keys, path), template_path=path)


def copy_rig_file(rig: Rig, path: Path, changes: dict[str, Any]) -> None:
    """Write `rig`, which must have a file, to `path` as a standalone rig file with `changes`.

    Relative paths are rebased so that they still resolve to the same files. The exceptions are
    those of `update_rig_file`.
    """
    assert rig.file_path
    document = read_toml(rig.file_path)
    if rig.table_keys:  # The rig is a table of a site file.
        rig_table = document.unwrap()["rigs"][rig.table_keys[1]]
        rig_table.pop("output", None)
        document = tomlkit.parse(
            tomlkit.dumps({"format": RIG_FORMAT_VERSION, "name": rig.name} | rig_table)
        )
    # A value is falsy if its key is unset or does not refer to a file.
    paths_by_key: dict[str, Any] = {
        "parallax_model": (rig.directory / rig.parallax_model).exists() and rig.parallax_model
    }
    for table_name, camera in (("ir", rig.thermal), ("rgb", rig.visible)):
        source_path = find_source_path(camera.source, rig.directory)
        paths_by_key[f"{table_name}.source"] = source_path and camera.source
        paths_by_key[f"{table_name}.certificate"] = camera.certificate and str(camera.certificate)
    prefix = os.path.relpath(rig.directory.resolve(), path.resolve().parent)
    rebased_paths = {
        key: f"{prefix}/{old_path}"
        for key, old_path in paths_by_key.items()
        if old_path and prefix != "." and not Path(old_path).expanduser().is_absolute()
    }
    text = _apply_changes(document, rebased_paths | changes, (), path)
    _write_text(path, text, template_path=rig.file_path)


def _apply_changes(
    document: Any, changes: RigChanges, table_keys: Sequence[str], path: Path
) -> str:
    """Return the text of `document` with `changes`, verified against the same edits on a dict."""
    original_text = tomlkit.dumps(document)
    expected = document.unwrap()
    edits = []
    for key, value in changes.items():
        relative_keys = key.split(".") if isinstance(key, str) else key
        edits.append(([*table_keys, *relative_keys], value))
    for key_path, value in edits:
        _set_value(expected, key_path, value, dict)
    # A table header inserted among dotted keys would capture the lines after it, so the second
    # attempt uses inline tables.
    for make_table in (dict, tomlkit.inline_table):
        text = original_text
        with suppress(TOMLKitError, ValueError):
            for key_path, value in edits:
                # Parse again for each edit, because tomlkit mishandles out-of-order tables.
                document = tomlkit.parse(text)
                _set_value(document, key_path, value, make_table)
                text = tomlkit.dumps(document)
            if tomlkit.parse(text).unwrap() == expected:
                return text
    raise InputError(
        f"Cannot edit {path} without altering its other keys. Define each table once, under a "
        "[table] header, or save to a new file."
    )


def _set_value(table: Any, key_path: list[str], value: Any, make_table: Callable[[], Any]) -> None:
    """Set `key_path` in `table` to `value`, or delete the key if `value` is None.

    A dict `value` is merged key by key, because replacing a whole table discards its comments.
    """
    key, *child_keys = key_path
    if key not in table:
        if child_keys and value is not None:
            child_table = make_table()
            _set_value(child_table, child_keys, value, make_table)
            value = child_table
        if value is not None:
            table[key] = value
    elif child_keys:
        _set_value(table[key], child_keys, value, make_table)
    elif value is None:
        del table[key]
    elif isinstance(value, dict):
        for child_key in dict.fromkeys([*value, *table[key]]):
            # `value` omits the defaults of `Lens`. Keep those that the file states explicitly.
            if child_key in value or table[key][child_key] not in (0, "pinhole"):
                _set_value(table[key], [child_key], value.get(child_key), make_table)
    elif table[key] != value:
        table[key] = value


def _write_text(path: Path, text: str, template_path: Path) -> None:
    """Write `text` to `path` with the BOM, line endings and permissions of `template_path`."""
    template = template_path.read_bytes() if template_path.exists() else b""
    bom = codecs.BOM_UTF8 if template.startswith(codecs.BOM_UTF8) else b""
    data = text.replace("\n", "\r\n" if b"\r\n" in template else "\n").encode()
    write_atomic(path.resolve(), bom + data, permissions_from=template_path)
