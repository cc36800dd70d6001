"""Each finding is expected by a test, and still shows the value that its page gives."""

import json
import subprocess
import sys
from pathlib import Path

from tests.libraries.findings import FINDINGS, INTRODUCTION
from tests.test_findings import agree, blocks

HERE = Path(__file__).parent


def test_each_finding_shows_its_value_without_the_harness():
    snippets = [blocks(text)[0] for text in FINDINGS.values()]
    output = subprocess.check_output(
        [sys.executable, "-P", HERE.with_name("findings_runner.py")],
        input=json.dumps([blocks(INTRODUCTION)[0], *snippets]),
        text=True,
    )
    for title, snippet, printed in zip(FINDINGS, snippets, json.loads(output.splitlines()[-1]), strict=True):
        assert agree(printed, snippet.splitlines()[-1].removeprefix("# ")), f"{title}: {printed}"


def test_each_finding_is_expected_by_a_test():
    source = "".join(file.read_text() for file in HERE.glob("test_*.py"))
    assert not [title for title in FINDINGS if f'"{title}"' not in source]
