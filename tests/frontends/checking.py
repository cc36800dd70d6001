import json
import re

import pytest
import torch

import harness
from tests.verdicts import raises_failure
from tests.zoo.entries import custom

doubled_gradient = custom(torch.clone, lambda g, x: 2 * g)
# The example alone, for tests of what is compared rather than of where.
NO_VARIANTS = ["layout", "values", "shapes", "state", "modes", "forward-mode"]


def passes(fn, *inputs, skip=NO_VARIANTS, **options):
    return harness.check(fn, *inputs, skip=skip, **options)


def fails(words, fn, *inputs, skip=NO_VARIANTS, **options):
    with raises_failure(match=words) as raised:
        harness.check(fn, *inputs, skip=skip, **options)
    return raised.value.result


def unproved(words, fn, *inputs, skip=NO_VARIANTS, **options):
    with pytest.raises(harness.Unproved, match=words) as raised:
        harness.check(fn, *inputs, skip=skip, **options)
    return raised.value.result


def waiver(result):
    return [*NO_VARIANTS, *json.loads(re.search(r"skip=(\[.*\])", result.message)[1])]
