"""LSTM and GRU with no dropout, in training mode: cuDNN has no backward in the other."""

from typing import Any

import torch


def lstm(*tensors: Any, **layers: Any) -> tuple[torch.Tensor, ...]:
    return torch.lstm(*tensors, dropout=0.0, train=True, **layers)  # type: ignore[call-overload]


def gru(*tensors: Any, **layers: Any) -> tuple[torch.Tensor, ...]:
    return torch.gru(*tensors, dropout=0.0, train=True, **layers)  # type: ignore[call-overload]


OPS = {"lstm": lstm, "gru": gru}
