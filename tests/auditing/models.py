"""Tiny models of well-known architectures, each with a loss on a fixed batch."""

import torch
from torch import nn

from tests.extras import require

VOCABULARY = 96
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def _text(kind, **config):
    transformers = require("transformers")
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **config))
    tokens = torch.randint(3, model.config.vocab_size, (2, 16))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def _images(kind, **config):
    transformers = require("transformers")
    config = transformers.AutoConfig.for_model(kind, num_labels=5, **config)
    model = transformers.AutoModelForImageClassification.from_config(config)
    images, labels = torch.randn(4, 3, 32, 32), torch.randint(5, (4,))
    return model, lambda: model(pixel_values=images, labels=labels).loss


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.lstm = nn.LSTM(16, 24, num_layers=2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.lstm(self.embedding(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _lstm():
    model, tokens = Recurrent(), torch.randint(VOCABULARY, (3, 13))
    return model, lambda: model(tokens)


_BUILDERS = {
    "llama": lambda: _text("llama", **_DECODER),
    "gpt2": lambda: _text(
        "gpt2", vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    ),
    "t5": lambda: _text(
        "t5",
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    ),
    "mixtral": lambda: _text("mixtral", **_DECODER, num_local_experts=4, output_router_logits=True),
    "vit": lambda: _images(
        "vit",
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        image_size=32,
        patch_size=8,
    ),
    "resnet": lambda: _images("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
    "lstm": _lstm,
}
NAMES = tuple(_BUILDERS)


def build(name):
    """The model in training mode, and a function that gives its loss."""
    torch.manual_seed(0)
    model, loss = _BUILDERS[name]()
    return model.train(), loss


def step(loss, optimizer, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        value = loss()
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
