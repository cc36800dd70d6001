"""LSTM and GRU with no dropout, in training mode: cuDNN has no backward in the other."""

from functools import partial

import torch

OPS = {name: partial(getattr(torch, name), dropout=0.0, train=True) for name in ("lstm", "gru")}
