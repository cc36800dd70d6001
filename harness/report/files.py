"""Reading and writing the user's files, where what goes wrong is a usage error."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.helpers.saving import write_atomically
from harness.model.errors import UsageError


@contextmanager
def os_errors_as(complaint: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{complaint}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    with os_errors_as(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lambda file: file.write(text.encode(errors="backslashreplace")))


def require_writable(folder: Path, complaint: str) -> None:
    """Refuse now what would otherwise fail at the end of a run. Nothing is created."""
    with os_errors_as(complaint):
        nearest = next(path for path in (folder, *folder.parents) if path.is_symlink() or path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
