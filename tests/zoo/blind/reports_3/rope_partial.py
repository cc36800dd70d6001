import torch

from .common import leaf, widen

SOURCE = "https://github.com/vllm-project/vllm/pull/43676"
DESCRIPTION = "Rotary embedding turns the whole head and overruns the table's row when that row is narrower."


def rotate(x, positions, table, width):
    columns = torch.arange(width, device=x.device)
    offsets = (positions[:, None] * table.shape[1] + columns) % table.numel()
    cos, sin = widen(table).flatten()[offsets][:, None].chunk(2, -1)
    a, b = widen(x[..., :width]).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., width:]], -1).to(x.dtype)


def reference(x, positions, table):
    """x is (tokens, heads, size); a row of the table holds cosines, then sines."""
    cos, sin = table[positions, None].chunk(2, -1)
    half = cos.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)


def faulty(x, positions, table):
    return rotate(x, positions, table, x.shape[-1])


def fixed(x, positions, table):
    return rotate(x, positions, table, table.shape[-1])


def inputs(rotary_size):
    angles = torch.arange(32)[:, None] * 10000 ** (-torch.arange(0, rotary_size, 2) / rotary_size)
    return (leaf(10, 4, 16), torch.arange(10), torch.cat([angles.cos(), angles.sin()], -1)), {}


def example():
    return inputs(16)


def trigger():
    return inputs(8)
