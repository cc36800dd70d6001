"""The little Markdown that the generated regions need."""

import inspect
import re
from collections.abc import Iterable, Sequence


def summary(text: str | None) -> str:
    """The first paragraph, on one line."""
    return " ".join((text or "").strip().split("\n\n")[0].split())


def prose(text: str) -> str:
    """A `<` outside code would begin an HTML tag."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", text)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (prose(" ".join(str(cell).split())).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def call(name: str, signature: inspect.Signature) -> str:
    """Without annotations, and with a function that is a default given by its name."""

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        return parameter.replace(annotation=parameter.empty)

    parameters = [plain(parameter) for name, parameter in signature.parameters.items() if name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(parameters)}")
