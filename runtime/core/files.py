"""Path checks and atomic writes that protect the user's existing files."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from duskfuse.runtime.core.constants import BUILTIN_PREFIX
from duskfuse.runtime.core.errors import InputError, summarize_error


def check_output_path(path: Path, overwrite: bool, input_paths: Iterable[Path] = ()) -> None:
    """Check that `path` is safe to write, and create its parent directory.

    Raises:
        InputError: Writing would modify one of `input_paths`, `path` is not writable, or `path` is
            a file or non-empty directory and `overwrite` is false.
    """
    for input_path in filter(os.path.exists, input_paths):
        is_inside_input = path.parent.exists() and path.parent.samefile(input_path)
        if is_inside_input or (
            path.exists() and any(map(path.samefile, _get_protected_paths(input_path)))
        ):
            raise InputError(
                f"Writing {path} would modify the input {input_path}. Choose another output path."
            )
    is_in_use = any(path.iterdir()) if path.is_dir() else path.is_file()
    if is_in_use and not overwrite:
        raise InputError(f"{path} already exists. Choose another output path, or pass --overwrite.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path if path.is_dir() else path.parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {summarize_error(error)}. Choose another output path."
        ) from None


def _get_protected_paths(input_path: Path) -> list[Path]:
    return [input_path, input_path.resolve().parent] if input_path.is_file() else [input_path]


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, or else append the lowest unused number to its stem."""
    numbered_paths = (path.with_stem(f"{path.stem}{number}") for number in count(1))
    return next(candidate for candidate in chain([path], numbered_paths) if not candidate.exists())


def resolve_builtin_name(
    name: object,
    builtin_names: Collection[str],
    marker_filename: str,
    base_directory: Path = Path(),
) -> str | None:
    """Return the entry of `builtin_names` that `name` refers to, or None.

    `name` may start with `BUILTIN_PREFIX`.

    Raises:
        InputError: `name` is ambiguous, because `base_directory / name` contains `marker_filename`.
    """
    if not isinstance(name, str) or name.removeprefix(BUILTIN_PREFIX) not in builtin_names:
        return None
    directory = base_directory / name
    if (directory / marker_filename).is_file():
        raise InputError(
            f"{name} is ambiguous: it is both a built-in name and the directory "
            f"{directory.resolve()}. Write {BUILTIN_PREFIX}{name} or ./{name}."
        )
    return name.removeprefix(BUILTIN_PREFIX)


def write_atomic(
    path: Path, data: bytes, durable: bool = True, permissions_from: Path | None = None
) -> None:
    """Replace `path` atomically, so that a killed process or a full disk leaves no partial file.

    If `path` exists and the owner cannot be copied, `path` is overwritten in place instead.

    Args:
        path: The file to create or replace.
        data: The new contents.
        durable: Whether to call `fsync` before the rename.
        permissions_from: The file whose mode and owner are copied, `path` by default. They matter
            because a rig file may contain a password.

    Raises:
        OSError: The write failed. The exception names `path`, not the temporary file.
    """
    permissions_from = permissions_from or path
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            has_correct_owner = True
            if permissions_from.exists():
                has_correct_owner = _copy_permissions(permissions_from, temporary_path)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if has_correct_owner or not path.exists():
            temporary_path.replace(path)
        else:
            # Only root can change a file's owner. The temporary file has shown that `data` fits.
            with path.open("r+b") as existing_file:
                existing_file.write(data)
                existing_file.truncate()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> bool:
    """Copy the mode and owner of `source`. Return False if the owner could not be copied."""
    shutil.copymode(source, destination)
    try:
        source_stat = source.stat()
        os.chown(destination, source_stat.st_uid, source_stat.st_gid)
    except OSError:  # Not permitted, or the owner is unmapped in this container or network mount.
        return False
    return True


@contextmanager
def stage_directory(path: Path, marker_filename: str) -> Iterator[Path]:
    """Yield an empty staging directory whose entries are moved into `path` if the block succeeds.

    `marker_filename` identifies the type of directory and is moved last. Other files that are
    already in `path` are preserved.

    Raises:
        InputError: `path` is a file, or a non-empty directory without `marker_filename`.
    """
    is_unmarked = path.exists() and not (path / marker_filename).exists()
    if is_unmarked and (path.is_file() or any(path.iterdir())):
        raise InputError(
            f"{path} exists but has no {marker_filename}. Choose a new or empty directory."
        )
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.resolve().parent) as staging_name:
        staging_directory = Path(staging_name)
        yield staging_directory
        path.mkdir(exist_ok=True)
        for file in sorted(
            staging_directory.iterdir(), key=lambda file: file.name == marker_filename
        ):
            file.replace(path / file.name)
