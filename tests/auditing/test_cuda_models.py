"""A transformer layer and an LSTM under autocast, routed to the ops that they call on CUDA."""

import pytest
import torch
from torch import nn

from tests.auditing import cuda_attention  # noqa: F401
from tests.auditing.cuda_kernels import installed
from tests.auditing.planting import entry, passing, unproved

aten = torch.ops.aten
pytestmark = pytest.mark.slow


def flash(query, key, value, mask, p, causal):
    return aten._scaled_dot_product_flash_attention(query, key, value, p, causal)[0]


def cudnn_lstm(x, state, weights, biased, layers, p, train, both, first):
    """Autocast casts its tensors to float16."""
    x, hx, cx, *weights = (tensor.half() for tensor in (x, *state, *weights))
    options = 2, hx.shape[-1], 0, layers, first, p, train, both, [], None
    return aten._cudnn_rnn(x, weights, 4 if biased else 2, None, hx, cx, *options)[:3]


@pytest.fixture(autouse=True)
def _as_on_cuda(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", flash)
    monkeypatch.setattr(torch._VF, "lstm", cudnn_lstm, raising=False)
    with installed():
        yield


def step(model, dtype):
    with torch.autocast("cpu", dtype):
        y = model(torch.randn(2, 50, 32))
    (y[0] if isinstance(y, tuple) else y).float().sin().sum().backward()


def test_a_transformer_layer_with_dropout_passes():
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    audit = passing(lambda: step(model, torch.bfloat16), model)
    assert entry(audit, "aten._scaled_dot_product_flash_attention_backward", "backward").passed


def test_an_lstm_passes():
    model = nn.LSTM(32, 24, 2, batch_first=True)
    audit = passing(lambda: step(model, torch.float16), model)
    assert entry(audit, "aten._cudnn_rnn_backward", "backward").passed


def test_an_lstm_with_dropout_between_its_layers_is_unproved():
    model = nn.LSTM(32, 8, 2, batch_first=True, dropout=0.1)
    unproved(lambda: step(model, torch.float16), "aten._cudnn_rnn .*dropout mask", model)
