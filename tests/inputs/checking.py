import json
import re

import pytest

import harness


def failure(check, *inputs, **options):
    with pytest.raises(harness.VerificationError) as caught:
        check(*inputs, **options)
    assert not isinstance(caught.value, harness.Unproved)
    return caught.value.result


def waiver_in(result):
    return json.loads(re.search(r"skip=(\[.*\])$", result.message)[1])
