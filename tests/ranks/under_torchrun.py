"""Run on every rank of a group, as torchrun would."""

import os

import psutil
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import harness
from tests.ranks.layers import LAYERS, summed

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
layer = LAYERS["mlp"]
# The ranks need not agree on the example.
example = [each + rank for each in layer.example()]
assert harness.check(layer.whole(None), *example, reference=layer.reference).status == "passed"
assert layer.check(None, reference=None, checks=["output", "gradient"]).status == "passed"
with pytest.raises(harness.Unproved, match="not compared: world size 6"):
    layer.check([size, 6], checks=["output"])
with pytest.raises(harness.VerificationError, match="only its own share"):
    layer.check(None, "input never reduced")
with pytest.raises(harness.UsageError, match="does not fit"):
    harness.check(harness.sharded(torch.sin, [Shard(1)], [Shard(1)]), torch.ones(4))

x = torch.arange(2.0 * size, requires_grad=True)
harness.sharded(torch.sin, [Shard(0)], [Shard(0)])(x).sum().backward()
torch.testing.assert_close(x.grad, x.cos())

hangs = harness.sharded(lambda x: x * 1 if rank else summed(x), [Replicate()], [Replicate()], timeout=2)
with pytest.raises(harness.VerificationError, match=f"(?s)rank 0 of {size} did not finish.*in summed"):
    harness.check(hangs, x, reference=torch.clone)
assert not psutil.Process().children()
print("done")
