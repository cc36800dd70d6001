"""The causes that the harness names for a function of the zoo."""

from unittest import mock

import harness
from harness.failures import diagnose, shrink

# The zoo files these under "values".
_OF_VALUES = ("non-finite", "large", "small", "at-zero", "ties")


def diagnosed(entry):
    """Each cause that is named, with its words."""
    clues, original = [], diagnose.diagnose

    def recording(*arguments):
        clues.extend(original(*arguments))
        return clues

    with (
        mock.patch.object(diagnose, "diagnose", recording),
        mock.patch.object(shrink, "shrink", lambda _, found: found),
    ):
        try:
            entry.check()
        except harness.VerificationError:
            return {"values" if clue.cause in _OF_VALUES else clue.cause: clue.text for clue in clues}
    raise AssertionError(f"{entry} was not caught")
