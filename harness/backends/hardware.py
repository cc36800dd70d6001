"""What this machine is, for known issues that need certain hardware."""

import platform
import re
from functools import cache
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")


@cache
def names(device: str) -> frozenset[str]:
    """The architecture, the CPU's features as Linux lists them, and the model of `device` if it is a GPU."""
    text = CPU_INFO.read_text() if CPU_INFO.is_file() else ""
    features = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    found = {platform.machine(), *(features[1].split() if features else ())}
    if device.startswith("cuda"):
        import torch

        if torch.cuda.is_available():
            found.add(torch.cuda.get_device_name(device))
    return frozenset(found)
