"""Reading and validation of user-written TOML files."""

from pathlib import Path
from typing import TypeVar

import tomlkit
from pydantic import BaseModel, ConfigDict, ValidationError
from tomlkit.exceptions import ParseError, TOMLKitError

from duskfuse.runtime.core.errors import InputError, summarize_error


class StrictConfig(BaseModel):
    """An immutable config table that rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


SchemaT = TypeVar("SchemaT", bound=BaseModel)


def read_text_file(path: Path, max_bytes: int = 10_000_000) -> str:
    """Return the text of the UTF-8 file at `path`, without any byte order mark.

    Raises:
        InputError: The file is unreadable, larger than `max_bytes` or not UTF-8.
    """
    try:
        size_bytes = path.stat().st_size
        if size_bytes > max_bytes:
            raise InputError(
                f"{path} is {size_bytes} bytes; the maximum is {max_bytes // 10**6} MB. "
                "Check the path."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {summarize_error(error)}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with UTF-8 encoding.") from None


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    """Parse the TOML file at `path`. Raise `InputError` if it is unreadable or invalid."""
    try:
        return tomlkit.parse(read_text_file(path))
    except TOMLKitError as error:
        # tomlkit's message may quote the line, which may contain a password.
        location = f" near line {error.line}" if isinstance(error, ParseError) else ""
        raise InputError(
            f"{path} is not valid TOML{location}. Define each key once, as key = value, with "
            "strings in straight quotes and Windows paths in 'single quotes'."
        ) from None


def validate_config(schema: type[SchemaT], values: object, source_name: object) -> SchemaT:
    """Validate `values` against `schema` and return the model instance.

    Raises:
        InputError: Validation failed. The message starts with `source_name` and lists the invalid
            keys. It omits their values, which may be passwords.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages = []
        for details in error.errors():
            key = ".".join(map(str, details["loc"]))
            if details["type"] == "extra_forbidden":
                reason = "unknown key, check its spelling"
            else:
                reason = details["msg"].removeprefix("Value error, ")
            messages.append(f"{key}: {reason}" if key else reason)
        raise InputError(f"{source_name}: {'; '.join(messages)}.") from None
