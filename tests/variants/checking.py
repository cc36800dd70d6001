import json
import re

from tests.verdicts import raises_failure


def failure(check, *inputs, **options):
    with raises_failure() as caught:
        check(*inputs, **options)
    return caught.value.result


def waiver_in(result):
    return json.loads(re.search(r"skip=(\[.*\])$", result.message)[1])
