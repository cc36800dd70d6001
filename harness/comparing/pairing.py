"""Which of the candidate's parameters, buffers and modules stands for which of the reference's."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from harness.comparing.inventory import Part
from harness.comparing.recording import Described

Pairs = list[tuple[Described, Described]]
Rule = Callable[[Described, Described], bool]


def paired(candidate: Iterable[Described], reference: Iterable[Described], trained: Collection[int]) -> Pairs:
    """By name, or else by order and shape. Equal values decide first, as a name or an order may mislead."""
    mine, theirs = list(candidate), list(reference)
    pairs: Pairs = []
    # The trained models pair with each other before any copy of one has a say.
    for only_active in (True, False):
        for is_parameter in (True, False):
            taken = [{id(pair[side]) for pair in pairs} for side in (0, 1)]
            left, right = (
                [
                    x
                    for x in side
                    if x.is_parameter == is_parameter and id(x) not in ids and x.active >= only_active
                ]
                for side, ids in zip((mine, theirs), taken)
            )
            pairs += _parameters(left, right) if is_parameter else _buffers(left, right, pairs)
    pairs += _untied(pairs, mine, theirs)
    # Each replica that the candidate trains stands for the same model.
    taken_keys = {a.key for a, _ in pairs}
    spare = [x for x in mine if x.key in trained and x.key not in taken_keys]
    return pairs + [(x, b) for x in spare for a, b in pairs if _is_replica(x, a)]


def _is_replica(a: Described, b: Described) -> bool:
    return a.model != b.model and a.names == b.names and a.shape == b.shape and is_equal(a, b)


def _buffers(left: list[Described], right: list[Described], parameters: Pairs) -> Pairs:
    """Two that are in modules whose parameters are paired need no common name."""
    owners = {(a.owner, b.owner) for a, b in parameters}

    def is_beside(a: Described, b: Described) -> bool:
        return (a.owner, b.owner) in owners and a.sample.is_floating_point() == b.sample.is_floating_point()

    rules: list[Rule] = [
        lambda a, b: is_beside(a, b) and _attribute(a) == _attribute(b),
        _is_named_alike,
        lambda a, b: is_beside(a, b) and is_equal(a, b),
        is_beside,
        lambda a, b: _attribute(a) == _attribute(b),
    ]
    return _greedily(left, right, rules)


def _parameters(left: list[Described], right: list[Described]) -> Pairs:
    named = _greedily(left, right, [_is_named_alike])
    if len(named) == len(left) == len(right) and all(is_equal(a, b) for a, b in named):
        return named
    pairs: Pairs = []

    def add(rule: Rule, order: Callable[[Described], Any] = lambda _: 0) -> None:
        taken = {id(x) for pair in pairs for x in pair}
        sides = (sorted((x for x in side if id(x) not in taken), key=order) for side in (left, right))
        pairs.extend(_greedily(next(sides), next(sides), [rule]))

    def add_siblings() -> None:
        owners = {(a.owner, b.owner) for a, b in pairs}
        add(lambda a, b: (a.owner, b.owner) in owners and _attribute(a) == _attribute(b) and is_equal(a, b))

    add(lambda a, b: _has_suffix(a, b) and _is_telling(a) and is_equal(a, b))
    add(lambda a, b: _is_telling(a) and is_equal(a, b))
    # Ones and zeros are equal by chance. They go by names that have held, or as the forward reads them.
    if all(_has_suffix(a, b) for a, b in pairs):
        add(lambda a, b: _has_suffix(a, b) and is_equal(a, b))
    add_siblings()
    taken = {id(x) for pair in pairs for x in pair}
    seen = all(x.read is not None for x in (*left, *right) if id(x) not in taken)
    add(is_equal, lambda x: x.read if seen else 0)
    add(_is_named_alike)
    add(_has_suffix)
    taken = {id(x) for pair in pairs for x in pair}
    left, right = ([x for x in side if id(x) not in taken] for side in (left, right))
    pairs += zip(left, right) if [a.shape for a in left] == [b.shape for b in right] else ()
    return sorted(pairs, key=lambda pair: pair[0].key)


def _is_telling(described: Described) -> bool:
    return bool((described.sample != described.sample[:1]).any())


def _greedily(left: Sequence[Described], right: Sequence[Described], rules: Sequence[Rule]) -> Pairs:
    free: dict[torch.Size, list[Described]] = {}
    for b in right:
        free.setdefault(b.shape, []).append(b)
    pairs: dict[int, tuple[Described, Described]] = {}
    for rule in rules:
        for a in (a for a in left if a.key not in pairs):
            alike = free.get(a.shape, [])
            if (at := next((at for at, b in enumerate(alike) if rule(a, b)), None)) is not None:
                pairs[a.key] = a, alike.pop(at)
    return list(pairs.values())


def _untied(pairs: Pairs, mine: list[Described], theirs: list[Described]) -> Pairs:
    """A tensor that one run has twice, and the other once under both names."""
    taken = {id(x) for pair in pairs for x in pair}
    tied = [pair for pair in pairs if len(pair[0].names) > 1 or len(pair[1].names) > 1]

    def fits(spare: Described, own: Described, other: Described) -> bool:
        alike = id(spare) not in taken and spare.model == own.model and spare.shape == other.shape
        return (
            alike
            and len(other.names) > len(own.names)
            and (_has_suffix(spare, other) or is_equal(spare, other))
        )

    found = [(x, b) for a, b in tied for x in mine if fits(x, a, b)]
    return found + [(a, x) for a, b in tied for x in theirs if fits(x, b, a)]


def is_equal(a: Described, b: Described) -> bool:
    return is_same_when_rounded(a.sample, b.sample)


def is_same_when_rounded(first: torch.Tensor, second: torch.Tensor, *others: torch.dtype) -> bool:
    dtypes = [dtype for dtype in (first.dtype, second.dtype, *others) if dtype.is_floating_point]
    if not dtypes:
        return torch.equal(first, second.to(first))
    # Each may have been rounded once, to another format.
    infos = list(map(torch.finfo, dtypes))
    step, least = max(info.eps for info in infos), max(info.eps * info.tiny for info in infos)
    first = first.to(second.device)
    return torch.equal(first, second) or torch.allclose(first.double(), second.double(), step, least, True)


def _is_named_alike(a: Described, b: Described) -> bool:
    return not set(a.names).isdisjoint(b.names)


def _has_suffix(a: Described, b: Described) -> bool:
    """One run may hold its model in a module of its own."""
    return any(f".{x}".endswith(f".{y}") or y.endswith(f".{x}") for x in a.names for y in b.names)


def _attribute(described: Described) -> str:
    return described.names[0].rpartition(".")[2]


def paired_modules(
    candidate: Sequence[Part], reference: Iterable[Part], keys: Mapping[int, int]
) -> dict[Part, Part]:
    """By the reference's. Modules pair by their parameters, or else by name in paired parents."""
    free = {(part.model, part.name): part for part in candidate}
    pairs: dict[tuple[int, str], tuple[Part, Part]] = {}
    for theirs in sorted(reference, key=lambda part: len(part.name.split(".")) if part.name else 0):
        parent, _, attribute = theirs.name.rpartition(".")
        held = {keys[key] for key in theirs.keys if key in keys}
        options = sorted(
            (part for part in free.values() if held and part.keys == held), key=lambda x: len(x.name)
        )
        if around := pairs.get((theirs.model, parent)):
            namesake = free.get((around[1].model, f"{around[1].name}.{attribute}".lstrip(".")))
            if namesake and (held & namesake.keys or not (held or namesake.keys)):
                options.insert(0, namesake)
        if options:
            pairs[theirs.model, theirs.name] = theirs, free.pop((options[0].model, options[0].name))
    return dict(pairs.values())
