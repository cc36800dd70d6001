"""For each op that takes an axis, a case along each axis of a 3-D tensor, counted from either end."""

from collections.abc import Callable

from harness import Case, indices, nonzero, normal, tied

from ._moving import at, distinct_indices
from ._reducing import distinct

SHAPE = (3, 4, 5)
AXES = {"axis_0": 0, "axis_1": 1, "axis_2": 2, "axis_minus_1": -1, "axis_minus_2": -2, "axis_minus_3": -3}
X, APART = normal(*SHAPE), distinct(*SHAPE)


def sized(dim: int, *size: int) -> list[int]:
    """The usual shape with another size along `dim`, or without that axis."""
    return [*SHAPE[: dim % 3], *size, *SHAPE[dim % 3 + 1 :]]


def after(dim: int, steps: int = 1) -> int:
    """The next axis, round the end, and counted from the same end as `dim`."""
    return (dim + steps) % 3 - 3 * (dim < 0)


def scattered(dim: int, **options) -> Case:
    index = distinct_indices(*sized(dim, 2), high=3, axis=dim)
    return Case(X, dim=dim, index=index, src=normal(*sized(dim, 2)), **options)


_BY_NAMES: dict[str, Callable[[int], Case]] = {
    "cumsum diff fft fftshift ifft ifftshift irfft log_softmax logcumsumexp logsumexp mean nanmean nansum "
    "normalize rfft softmax softmin sparsemax std std_mean sum unbind var var_mean vector_norm": lambda dim: (
        Case(X, dim=dim)
    ),
    "amax amin argmax argmin argsort cummax cummin max median min sort": lambda dim: Case(APART, dim=dim),
    "cumprod prod": lambda dim: Case(nonzero(*SHAPE), dim=dim),
    "all": lambda dim: Case(tied(*SHAPE), dim=dim),
    "any": lambda dim: Case(tied(*SHAPE).map(lambda array: array == 0), dim=dim),
    "kthvalue topk": lambda dim: Case(APART, k=2, dim=dim),
    "glu": lambda dim: Case(normal(2, 4, 6), dim=dim),
    "cosine_similarity": lambda dim: Case(X, X, dim=dim),
    "cross": lambda dim: Case(*[normal(3, 3, 3)] * 2, dim=dim),
    "tensordot": lambda dim: Case(X, X, dims=([dim], [dim])),
    "fft2 fftn ifft2 ifftn irfft2 irfftn matrix_norm rfft2 rfftn": lambda dim: Case(X, dim=(dim, after(dim))),
    # Shapes
    "cat": lambda dim: Case([X, normal(*sized(dim, 2))], dim=dim),
    "stack": lambda dim: Case([normal(3, 4)] * 2, dim=dim),
    "chunk": lambda dim: Case(X, chunks=2, dim=dim),
    "split": lambda dim: Case(X, split_size_or_sections=2, dim=dim),
    "narrow": lambda dim: Case(X, dim=dim, start=1, length=2),
    "slice_copy": lambda dim: Case(X, dim=dim, start=1, step=2),
    "squeeze": lambda dim: Case(normal(*sized(dim, 1)), dim=dim),
    "unsqueeze": lambda dim: Case(normal(3, 4), dim=dim),
    "flatten": lambda dim: Case(X, start_dim=dim, end_dim=dim if dim in (0, 2, -1) else dim + 1),
    "flip": lambda dim: Case(X, dims=(dim,)),
    "roll": lambda dim: Case(X, shifts=1, dims=dim),
    "permute": lambda dim: Case(X, dims=(dim, after(dim, 2), after(dim))),
    "transpose": lambda dim: Case(X, dim0=dim, dim1=after(dim)),
    "diagonal": lambda dim: Case(X, offset=1, dim1=dim, dim2=after(dim)),
    "diag_embed": lambda dim: Case(normal(2, 3), offset=1, dim1=dim, dim2=after(dim)),
    "repeat_interleave": lambda dim: Case(X, repeats=2, dim=dim),
    "unfold_copy": lambda dim: Case(X, dimension=dim, size=2, step=1),
    # Indexing
    "select": lambda dim: Case(X, dim=dim, index=1),
    "gather": lambda dim: Case(X, dim=dim, index=indices(*sized(dim, 2), high=3)),
    "take_along_dim": lambda dim: Case(X, indices(*sized(dim, 2), high=3), dim=dim),
    "index_select": lambda dim: Case(X, dim=dim, index=at([2, 0])),
    "index_add index_copy": lambda dim: Case(X, dim=dim, index=at([2, 0]), source=normal(*sized(dim, 2))),
    "index_fill": lambda dim: Case(X, dim=dim, index=at([2, 0]), value=7),
    "scatter scatter_add": scattered,
    "scatter_reduce": lambda dim: scattered(dim, reduce="mean"),
    "select_scatter": lambda dim: Case(X, normal(*sized(dim)), dim=dim, index=1),
    "slice_scatter": lambda dim: Case(X, normal(*sized(dim, 2)), dim=dim, start=1, end=3),
    "diagonal_scatter": lambda dim: Case(normal(3, 3, 3), normal(3, 2), offset=1, dim1=dim, dim2=after(dim)),
    "set_value": lambda dim: Case(X, normal(*sized(dim, 2)), axes=[dim], starts=[1], ends=[3], steps=[1]),
}
_MAKERS = {name: make for names, make in _BY_NAMES.items() for name in names.split()}


def along_every_axis(name: str) -> dict[str, Case]:
    make = _MAKERS.get(name)
    return {label: make(dim).only("float32") for label, dim in AXES.items()} if make else {}
