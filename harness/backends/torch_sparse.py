"""Sparse tensors of every layout as plain ones: a value and a column of indices for each entry."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from harness.model.errors import Fault, users_code
from harness.model.objects import Recipe
from harness.torch_private import coo_parts

_BY_COLUMNS, _BLOCKED = (torch.sparse_csc, torch.sparse_bsc), (torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, *_BY_COLUMNS, *_BLOCKED)
# A result with more elements is not made dense. Its entries are added up in a prime number of bins.
_MOST_DENSE, _BINS = 1 << 26, 65_521
_read_at: ContextVar[tuple[int, Sequence[int]]] = ContextVar("read_at", default=(-1, ()))


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _LAYOUTS


@dataclass(eq=False)
class Sparse(Recipe):
    """Variants may cut `values` short and resize `extent`. Entries that no longer fit are left out."""

    values: Any
    # A row for each batch axis and sparse axis. A blocked layout counts in blocks.
    indices: Any
    # It has the sizes of those axes, and then an axis of 0, so it takes no memory.
    extent: Any
    layout: torch.layout
    coalesced: bool
    # It must then stay square.
    symmetric: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Sparse":
        indices, values = entries(tensor.detach())
        extent = values.new_empty((*tensor.shape[: len(indices)], 0), dtype=torch.bool)
        coalesced = not tensor.is_sparse or tensor.is_coalesced()
        return cls(values.requires_grad_(tensor.requires_grad), indices, extent, tensor.layout, coalesced)

    def grid(self) -> list[int]:
        """What each row of `indices` stays below."""
        return _grid(self.extent.shape[:-1], self.layout, self.values.shape)

    def made(self) -> torch.Tensor:
        # A stand-in has no indices to read.
        if self.values.is_meta:
            return self.values  # type: ignore[no-any-return]
        with users_code():
            if len(self.values) > self.indices.shape[1] or self.extent.ndim != len(self.indices) + 1:
                raise ValueError("the values of a sparse tensor do not fit its indices")
            if self.symmetric and self.extent.shape[0] != self.extent.shape[1]:
                raise ValueError("a symmetric matrix must be square")
            if self.layout in _BLOCKED and 0 in self.values.shape[1:]:
                raise ValueError("torch's kernels crash on blocks that have no elements")
            indices, values = self.indices[:, : len(self.values)], self.values
            if not (inside := _inside(indices, self.grid())).all():
                indices, values = indices[:, inside], values[inside]
            return _Assembling.apply(values, indices.contiguous(), self)  # type: ignore[no-any-return]

    def assembled(self, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """It is validated, since torch's kernels read and write wherever an index points."""
        shape = *self.extent.shape[:-1], *values.shape[3 if self.layout in _BLOCKED else 1 :]
        options: Any = {"device": values.device, "check_invariants": True}
        if self.layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=self.coalesced, **options)
        grid, order = self.grid(), -1 if self.layout in _BY_COLUMNS else 1
        batch, matrices = grid[:-2], math.prod(grid[:-2])
        if batch and _keys(indices[:-2], batch).bincount(minlength=matrices).diff().any():
            raise ValueError("the matrices of a sparse batch must have equally many entries")
        lead = *batch, len(values) // max(matrices, 1)
        major, minor = (row.reshape(lead).clone() for row in list(indices[-2:])[::order])
        starts = torch.arange(grid[-2:][::order][0] + 1).to(major).repeat(*batch, 1)
        offsets, values = torch.searchsorted(major, starts).to(major), values.view(lead + values.shape[1:])
        return torch.sparse_compressed_tensor(offsets, minor, values, shape, layout=self.layout, **options)


class _Assembling(torch.autograd.Function):
    """Each entry gets the gradient at its place, whatever layout and pattern that arrives in."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, indices: torch.Tensor, recipe: Sparse) -> torch.Tensor:
        ctx.indices, ctx.grid = indices.to(torch.int64, copy=True), recipe.grid()
        ctx.block = values.shape[1:3] if recipe.layout in _BLOCKED else None
        return recipe.assembled(indices, values.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        wanted, rank = ctx.indices, len(ctx.indices)
        if is_sparse(gradient):
            given, values = _checked_entries(gradient, "the gradient to a sparse input")
            if len(given) == rank and not ctx.block and gradient.layout not in _BLOCKED:
                keys = torch.cat([_keys(wanted, ctx.grid), _keys(given, ctx.grid)])
                ours, theirs = keys.unique(return_inverse=True)[1].split([wanted.shape[1], len(values)])
                return _summed(values, theirs, len(keys))[ours], None, None
            gradient = gradient.to_dense()
        if ctx.block:
            gradient = gradient.unflatten(rank - 1, (ctx.grid[-1], ctx.block[1]))
            gradient = gradient.unflatten(rank - 2, (ctx.grid[-2], ctx.block[0])).transpose(rank - 1, rank)
        return gradient[tuple(wanted)], None, None


def entries(tensor: torch.Tensor, what: str = "a sparse tensor") -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values as they are stored. Raises Fault if reading it could crash the process."""
    if tensor.is_sparse:
        indices, values = coo_parts(tensor)
    else:
        by_columns, values = tensor.layout in _BY_COLUMNS, tensor.values()
        offsets = tensor.ccol_indices() if by_columns else tensor.crow_indices()
        minor = tensor.row_indices() if by_columns else tensor.col_indices()
        if offsets[..., 0].any() or (offsets.diff() < 0).any() or (offsets[..., -1] != minor.shape[-1]).any():
            raise Fault(f"{what} has offsets that do not rise from 0 to its count of entries")
        *batch, places = torch.ones_like(minor).nonzero().T.to(minor)
        major = torch.searchsorted(offsets.contiguous(), places.reshape(minor.shape).contiguous(), right=True)
        pair = [major.flatten().to(minor) - 1, minor.flatten()]
        indices, values = (
            torch.stack([*batch, *pair[:: -1 if by_columns else 1]]),
            values.flatten(0, len(batch)),
        )
    grid = _grid(tensor.shape[: len(indices)], tensor.layout, values.shape)
    if not _inside(indices, grid).all():
        raise Fault(f"{what} has an index that is out of range")
    if tensor.is_sparse and tensor.is_coalesced() and (_keys(indices, grid).diff() <= 0).any():
        raise Fault(f"{what} is marked as coalesced, and its indices are not sorted or not distinct")
    return indices, values


def _checked_entries(tensor: torch.Tensor, what: str) -> tuple[torch.Tensor, torch.Tensor]:
    """With values that pass a gradient on."""
    found = entries(tensor, what)
    return ((merged := tensor.coalesce()).indices(), merged.values()) if tensor.is_sparse else found


def by_value(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Plain tensors that depend neither on its layout, nor on the order of its entries or on stored zeros."""
    indices, values = _checked_entries(tensor, "a sparse output")
    if tensor.layout in _BLOCKED:
        return [tensor.to_dense()]
    sizes, (size, places) = list(tensor.shape[: len(indices)]), _read_at.get()
    for axis in [axis for axis, own in enumerate(sizes) if own == size]:
        known = indices.new_tensor(places)
        kept = torch.isin(indices[axis], known)
        indices, values, sizes[axis] = indices[:, kept], values[kept], len(places)
        indices[axis] = torch.searchsorted(known, indices[axis])
    keys, count = _keys(indices, sizes), math.prod(sizes)
    if count * math.prod(values.shape[1:]) <= _MOST_DENSE:
        return [_summed(values, keys, count).view([*sizes, *values.shape[1:]])]
    return [_summed(values, keys % _BINS, _BINS), keys.new_tensor(sizes)]


@contextmanager
def read_at(places: Sequence[int], size: int) -> Iterator[None]:
    """Of each axis of that size, `by_value` then gives only these places."""
    token = _read_at.set((size, places))
    try:
        yield
    finally:
        _read_at.reset(token)


def _summed(values: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, places, values)


def _grid(sizes: Any, layout: torch.layout, of_values: Any) -> list[int]:
    block = (*[1] * (len(sizes) - 2), *of_values[1:3]) if layout in _BLOCKED else [1] * len(sizes)
    return [size // max(side, 1) for size, side in zip(sizes, block)]


def _inside(indices: torch.Tensor, grid: list[int]) -> torch.Tensor:
    return ((indices >= 0) & (indices < indices.new_tensor(grid, dtype=torch.int64)[:, None])).all(0)


def _keys(indices: torch.Tensor, sizes: Any) -> torch.Tensor:
    """Each entry's place in row-major order."""
    keys = indices.new_zeros(indices.shape[1], dtype=torch.int64)
    for row, size in zip(indices, sizes):
        keys = keys * size + row
    return keys
