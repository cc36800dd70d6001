"""Sets that a language model wrote and labelled with no sight of this project. Each stays as it was written.

An entry's `build()` gives the function, its reference, and one example as arguments and keywords.
"""

import importlib
import pkgutil

SETS = {
    each.name: importlib.import_module(f"{__name__}.{each.name}").ENTRIES
    for each in pkgutil.iter_modules(__path__)
    if each.ispkg
}
