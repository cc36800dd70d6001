"""Faulty and sound functions of our own making, each with one ordinary example."""

from tests.zoo import faulty_formulas, faulty_memory, faulty_values, sound
from tests.zoo.entries import ENTRIES

FAULTY = [entry for entry in ENTRIES if entry.kind != "sound"]
SOUND = [entry for entry in ENTRIES if entry.kind == "sound"]
__all__ = ["FAULTY", "SOUND", "faulty_formulas", "faulty_memory", "faulty_values", "sound"]
