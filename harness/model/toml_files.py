"""Reading a TOML file that a person wrote."""

import tomllib
from pathlib import Path
from typing import Any

from harness.model.errors import UsageError


def read_toml(path: Path, called: str) -> dict[str, Any]:
    try:
        # Windows editors start a file with a byte-order mark, which TOML does not allow.
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{called} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{called} is not UTF-8 text") from None
    except ValueError as error:
        raise UsageError(f"{called} is not valid TOML: {error}") from None
