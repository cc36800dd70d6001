"""Each entry point as a user calls it, on sound code and on a planted fault. Only `make cuda` runs these."""

import importlib.util
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import harness
from tests.devices.hardware.environment import ROOT
from tests.devices.on_device.conftest import DEVICE, STAND_IN, device  # noqa: F401
from tests.extras import require
from tests.verdicts import raises_failure

pytestmark = pytest.mark.filterwarnings("error:.*Disabling autocast")

KIND = DEVICE.partition(":")[0]
ATTENTION = [SDPBackend.FLASH_ATTENTION]
ATTENTION += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION] if KIND == "cuda" else []
HALVES = [torch.bfloat16, torch.float16]
# Efficient attention pads its logsumexp to a multiple of 32, which this length is not.
BATCH, LENGTH, WIDTH, HEADS, WORDS = 2, 50, 64, 2, 40


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g


class Transformer(nn.Module):
    def __init__(self, on_query):
        super().__init__()
        self.on_query, self.embedding = on_query, nn.Embedding(WORDS, WIDTH)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(self.on_query(q), k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


class Recurrent(nn.Module):
    def __init__(self, on_state):
        super().__init__()
        self.on_state, self.embedding = on_state, nn.Embedding(WORDS, 16)
        self.lstm, self.head = nn.LSTM(16, 16, num_layers=2, batch_first=True), nn.Linear(16, WORDS)

    def forward(self, tokens):
        return self.head(self.on_state(self.lstm(self.embedding(tokens))[0]))


def audited_step(kind, inside, dtype, length):
    if STAND_IN:
        pytest.skip("the stand-in device has no autocast")
    torch.manual_seed(0)
    model, tokens = kind(inside).to(DEVICE), torch.randint(WORDS, (BATCH, length + 1)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    with harness.audit(model) as audit:
        with torch.autocast(KIND, dtype):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
    assert audit.result.status == "passed"
    return audit


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("backend", ATTENTION, ids=lambda backend: backend.name)
def test_the_audit_of_a_transformer_judges_fused_attention(backend, dtype):
    with sdpa_kernel(backend):
        audit = audited_step(Transformer, nn.Identity(), dtype, LENGTH)
    judged = {entry.phase for entry in audit.entries if "attention" in entry.op and entry.judged}
    assert judged == {"forward", "backward"}


def test_the_audit_of_an_lstm_passes():
    audited_step(Recurrent, nn.Identity(), torch.bfloat16, 7)


@pytest.mark.parametrize("kind", [Transformer, Recurrent])
def test_the_audit_finds_a_doubled_gradient(kind):
    with raises_failure("^DoubledGradient.*backward"):
        audited_step(kind, DoubledGradient.apply, torch.bfloat16, 7)


@pytest.fixture(scope="module")
def example():
    if STAND_IN:
        pytest.skip("Triton cannot run on the stand-in device")
    require("triton")
    spec = importlib.util.spec_from_file_location("softmax", ROOT / "examples/triton_kernel/softmax.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plain_softmax(x):
    return x.softmax(-1)


def test_a_triton_kernel_passes(example):
    options = {"dtypes": ["float32", "float16", "bfloat16"]}
    if KIND == "cpu":
        # Triton's interpreter gets bfloat16 wrong, and takes minutes for the longest axes.
        options = {"dtypes": ["float32", "float16"], "skip": ["size-257", "long", "very-long"]}
    x = torch.randn(4, 32, device=DEVICE)
    assert harness.check(example.softmax, x, reference=plain_softmax, **options).status == "passed"


def test_a_triton_kernel_that_pads_wrongly_fails(example):
    with raises_failure("gradient"):
        harness.check(example.wrong_softmax, torch.randn(4, 32, device=DEVICE), reference=plain_softmax)


TASK = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 16)

    def forward(self, x):
        return torch.relu(self.linear(x))

def get_inputs():
    return [torch.rand(8, 32)]

def get_init_inputs():
    return []
"""
SOLUTION = """
class ModelNew(Model):
    def forward(self, x):
        assert x.device.type == {kind!r}
        return (x @ self.linear.weight.T + self.linear.bias).clamp(min={least})
"""


@pytest.mark.parametrize(("least", "code", "words"), [(0, 0, "PASSED"), (0.01, 1, "the output is wrong")])
def test_harness_check(tmp_path, least, code, words):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "solution.py").write_text(SOLUTION.format(kind=KIND, least=least))
    start = f"{'import tests.devices.toy; ' * STAND_IN}from harness.cli import main; main()"
    files = [tmp_path / "task.py", tmp_path / "solution.py"]
    command = [sys.executable, "-c", start, "check", *files, "--device", DEVICE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout) == (code, True), done.stdout + done.stderr
