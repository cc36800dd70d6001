"""Modules that keep something made from their weights or their inputs."""

import functools

import torch
from torch import nn
from torch.nn import functional

from tests.modules.entries import found_by, rows, sound
from tests.zoo.entries import custom


def linear():
    return nn.Linear(6, 4)


class Packed(nn.Linear):
    """It multiplies by a packed copy of its weight, which it makes again when `key` changes."""

    packed = made_for = None

    def __init__(self, key):
        super().__init__(6, 4)
        self.key = key

    def forward(self, x):
        if self.packed is None or self.made_for != self.key(self.weight):
            self.packed, self.made_for = self.weight.detach().T.contiguous(), self.key(self.weight)
        return x @ (self.packed + (self.weight - self.weight.detach()).T) + self.bias


def by_values(weight):
    return weight.tolist(), torch.is_inference_mode_enabled()


@found_by("optimizer-step")
def packed_once():
    return Packed(lambda weight: None), linear(), rows()


@found_by("optimizer-step")
def packed_by_address():
    return Packed(torch.Tensor.data_ptr), linear(), rows()


@sound
def packed_by_version():
    return Packed(lambda weight: weight._version), linear(), rows()


@sound
def packed_by_values():
    return Packed(by_values), linear(), rows()


@sound
def packed_by_values_and_used_before():
    (module := Packed(by_values))(rows())
    return module, linear(), rows()


@found_by("optimizer-step")
def packed_once_in_a_closure():
    weight, cache = torch.randn(4, 6, requires_grad=True), {}

    def fn(x):
        packed = cache.setdefault(x.dtype, weight.detach().T.contiguous())
        return x @ (packed + (weight - weight.detach()).T)

    return fn, lambda x: x @ weight.T, rows()


class PackedAtFirst(nn.Linear):
    def __init__(self, trains=True):
        super().__init__(6, 4)
        nn.init.ones_(self.bias)
        self.trains = trains
        self.requires_grad_(trains)
        self.folded = torch.cat([self.weight.T, self.bias[None]]).detach()

    def forward(self, x):
        if torch.is_grad_enabled() and self.trains:
            return super().forward(x)
        return x @ self.folded[:-1] + self.folded[-1]


@found_by("eval")
def packed_in_the_constructor():
    return PackedAtFirst(), linear(), rows()


@sound
def frozen_and_packed_in_the_constructor():
    return PackedAtFirst(trains=False), linear().requires_grad_(False), rows()


class FrozenFold(nn.BatchNorm1d):
    folded = None

    def forward(self, x):
        if self.folded is None:
            with torch.inference_mode(False):
                scale = self.weight * (self.running_var + self.eps).rsqrt()
                self.folded = scale, self.bias - scale * self.running_mean
        return x * self.folded[0] + self.folded[1]


@sound
def frozen_norm_folded_at_its_first_call():
    return *(kind(6).requires_grad_(False).eval() for kind in (FrozenFold, nn.BatchNorm1d)), rows()


class Served(nn.Linear):
    """It folds its gain into its weight for inference, and drops that on the named events."""

    folded = None

    def __init__(self, *events):
        super().__init__(6, 4)
        self.gain, self.events = nn.Parameter(torch.ones(4, 1)), events
        if "load" in events:
            self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "folded", None))

    def train(self, mode=True):
        if mode and "train" in self.events:
            self.folded = None
        return super().train(mode)

    def forward(self, x):
        if self.training or torch.is_grad_enabled() or "never" in self.events:
            return functional.linear(x, self.gain * self.weight, self.bias)
        if self.folded is None:
            self.folded = self.gain * self.weight
        return functional.linear(x, self.folded, self.bias)


@found_by("optimizer-step")
def fold_outlives_training():
    return Served("load"), Served("never"), rows()


@found_by("loaded")
def fold_outlives_loading():
    return Served("train"), Served("never"), rows()


@sound
def fold_is_dropped():
    return Served("train", "load"), Served("never"), rows()


@sound
def fold_is_dropped_and_was_used():
    with torch.no_grad():
        (module := Served("train", "load").eval())(rows())
    return module, Served("never").eval(), rows()


class Cast(nn.Linear):
    cast = None

    def forward(self, x):
        if self.cast is None or not torch.equal(self.cast, self.weight.T):
            self.cast = self.weight.T.contiguous()
        return x @ self.cast + self.bias


@found_by("inference-first")
def cast_is_first_made_without_a_graph():
    return Cast(6, 4), linear(), rows()


class Refilled(nn.Linear):
    def __init__(self, registered):
        super().__init__(6, 4)
        if registered:
            self.register_buffer("packed", torch.zeros(6, 4), persistent=False)
        else:
            self.packed = torch.zeros(6, 4)

    def forward(self, x):
        if not torch.equal(self.packed, self.weight.T):
            self.packed.copy_(self.weight.detach().T)
        return x @ (self.packed + (self.weight - self.weight.detach()).T) + self.bias


@sound
def packed_into_a_buffer():
    return Refilled(registered=True), linear(), rows()


@sound
def packed_into_an_attribute():
    return Refilled(registered=False), linear(), rows()


@sound(alone=False)
def a_view_of_the_weight_follows_it():
    class Viewed(nn.Linear):
        def forward(self, x):
            return x @ (self.view + (self.weight - self.weight.detach()).T) + self.bias

    module = Viewed(6, 4)
    module.view = module.weight.data.T
    return module, linear(), rows()


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6), requires_grad=False)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(4, 2))

    def forward(self, x):
        return x @ self.weight.T + 2 * x @ self.down.T @ self.up.T


class Merging(Adapter):
    merged = False

    def __init__(self, merge=2, unmerge=2):
        super().__init__()
        self.scales = merge, -unmerge

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.scales[mode] * self.up.data @ self.down.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ self.weight.T if self.merged else super().forward(x)


@sound
def adapter_is_merged_in_eval_mode():
    return Merging(), Adapter(), rows()


@found_by("eval", alone=False)
def adapter_is_merged_without_its_scale():
    return Merging(1, 1), Adapter(), rows()


@found_by("inference-first")
def adapter_is_not_wholly_unmerged():
    return Merging(2, 1), Adapter(), rows()


class Positions(nn.Module):
    def table(self, length, offset=0):
        return torch.outer(torch.arange(offset, offset + length), 0.5 ** torch.arange(6)).cos()

    def forward(self, x, offset=0):
        return x * self.table(len(x), offset)


class Cached(Positions):
    length = 0

    def __init__(self, registered=False, guards=True, read=lambda table, length: table[:length]):
        super().__init__()
        self.guards, self.read = guards, read
        if registered:
            self.register_buffer("cache", torch.zeros(0, 6), persistent=False)

    def forward(self, x):
        if len(x) > self.length or not self.length:
            with torch.inference_mode(torch.is_inference_mode_enabled() and not self.guards):
                self.cache, self.length = self.table(len(x)), len(x)
        return x * self.read(self.cache, len(x))


@sound
def table_grows():
    return Cached(), Positions(), rows()


@sound
def table_grows_in_a_buffer():
    return Cached(registered=True), Positions(), rows()


@sound
def table_grows_on_both_sides():
    return Cached(registered=True), Cached(registered=True, read=lambda t, n: t.narrow(0, 0, n)), rows()


@found_by("earlier-calls")
def table_is_read_from_its_end():
    return Cached(registered=True, read=lambda table, length: table[-length:]), Positions(), rows()


@sound
def table_is_an_inference_tensor():
    return Cached(guards=False), Positions(), rows()


@found_by("earlier-calls")
def table_is_extended_from_zero():
    class Extended(Positions):
        cache = torch.zeros(0, 6)

        def forward(self, x):
            if len(x) > len(self.cache):
                self.cache = torch.cat([self.cache, self.table(len(x) - len(self.cache))])
            return x * self.cache[: len(x)].clone()

    return Extended(), Positions(), rows()


class Keyed(Positions):
    def __init__(self, key):
        super().__init__()
        self.key, self.tables = key, {}

    def forward(self, x, offset):
        if (key := self.key(len(x), offset)) not in self.tables:
            self.tables[key] = self.table(len(x), offset)
        return x * self.tables[key].clone()


@found_by("earlier-calls")
def key_lacks_the_offset():
    return Keyed(lambda length, offset: length), Positions(), rows(), 3


@sound
def key_has_the_offset():
    return Keyed(lambda *both: both), Positions(), rows(), 3


@found_by("earlier-calls")
def key_lacks_the_dtype():
    class Narrow(Positions):
        cache = ()

        def forward(self, x):
            if len(self.cache) != len(x):
                self.cache = self.table(len(x)).to(x.dtype)
            return x * self.cache.clone()

    return Narrow(), Positions(), rows()


@sound
def table_is_memoised():
    class Memoised(Positions):
        def __init__(self):
            super().__init__()
            self.table = functools.cache(self.table)

        def forward(self, x):
            return x * self.table(len(x)).clone()

    return Memoised(), Positions(), rows()


@found_by("earlier-calls")
def mask_is_cached_by_its_shape():
    class Pools(nn.Module):
        weights = None

        def forward(self, x, keep):
            if self.weights is None or self.weights.shape != keep.shape:
                self.weights = keep.to(x.dtype)
            return x * self.weights.clone()

    return Pools(), lambda x, keep: x * keep, rows(), rows() > 0


class Stashes(nn.Module):
    """Its backward finds the input on the module."""

    def forward(self, x):
        self.input = x.detach()
        return custom(torch.sin, lambda g, _: g * self.input.cos())(x)


@found_by("used-twice")
def input_is_saved_on_the_module():
    return Stashes(), torch.sin, rows()


@sound
def activations_are_kept_for_logging():
    class Logs(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.last = super().forward(x).detach()
            return super().forward(x)

    return Logs(6, 4), linear(), rows()


class Adapted(nn.Module):
    """A frozen layer beside one that trains. With a `key`, it keeps a transpose of the frozen weight."""

    packed = made_for = None

    def __init__(self, key=None):
        super().__init__()
        self.base, self.adapter, self.key = linear().requires_grad_(False), linear(), key

    def forward(self, x):
        weight = self.base.weight
        if self.key is None or weight.requires_grad:
            return self.base(x) + self.adapter(x)
        if self.packed is None or self.made_for != self.key(weight):
            self.packed, self.made_for = weight.T.contiguous(), self.key(weight)
        return x @ self.packed + self.base.bias + self.adapter(x)


@found_by("loaded", alone=False)
def frozen_weight_that_outlives_its_checkpoint():
    return Adapted(lambda weight: torch.is_inference_mode_enabled()), Adapted(), rows()


@sound
def frozen_weight_packed_by_values():
    return Adapted(by_values), Adapted(), rows()
