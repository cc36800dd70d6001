import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "helpers.md"


def test_examples_on_the_helpers_page_hold():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
