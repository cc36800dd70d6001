"""Running a user's script as `python SCRIPT` would, and ending it early."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch


class Enough(BaseException):
    """Not an Exception, so that a training loop which catches those lets it through."""


def run_as_main(script: Path, arguments: Sequence[str]) -> str | None:
    """Why the script did not end well, if it did not. A crash prints its traceback, from the script down."""
    argv, path = [str(script), *arguments], [str(script.resolve().parent), *sys.path]
    try:
        with patch.multiple(sys, argv=argv, path=path):
            runpy.run_path(str(script), run_name="__main__")
    except Enough:
        pass
    except SystemExit as stop:
        return f"the script exited with {stop.code!r}" if stop.code else None
    except KeyboardInterrupt:
        return "the script was interrupted"
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"the script raised {type(error).__name__}"
    return None
