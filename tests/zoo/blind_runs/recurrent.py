"""Pairs that train recurrent nets and a gated linear recurrence."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .common import faulty, run, sgd, sound, stream, swapped

VOCAB, WIDTH, LENGTH = 17, 12, 6


class Tagger(nn.Module):
    def __init__(self, core, padding_idx=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=padding_idx)
        self.core = core()
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, state=None):
        hidden, state = self.core(self.embed(tokens), state)
        return self.head(hidden), state


class LoopedLSTM(nn.LSTM):
    def forward(self, x, state=None):
        h = c = x.new_zeros(len(x), self.hidden_size)
        outputs = []
        for inputs in F.linear(x, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0).unbind(1):
            i, f, g, o = torch.addmm(inputs, h, self.weight_hh_l0.T).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1), (h[None], c[None])


class HoistedBiasGRU(nn.GRU):
    def forward(self, x, state=None):
        h = x.new_zeros(len(x), self.hidden_size)
        outputs = []
        for inputs in F.linear(x, self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0).unbind(1):
            input_r, input_z, input_n = inputs.chunk(3, 1)
            hidden_r, hidden_z, hidden_n = (h @ self.weight_hh_l0.T).chunk(3, 1)
            candidate = torch.tanh(input_n + (input_r + hidden_r).sigmoid() * hidden_n)
            h = torch.lerp(candidate, h, (input_z + hidden_z).sigmoid())
            outputs.append(h)
        return torch.stack(outputs, 1), h[None]


class LinearRecurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)

    def scan(self, decay, drive):
        states = [drive[:, 0]]
        for t in range(1, drive.shape[1]):
            states.append(decay[:, t] * states[-1] + drive[:, t])
        return torch.stack(states, 1)

    def forward(self, x, state=None):
        decay = self.gate(x).sigmoid()
        return self.scan(decay, (1 - decay) * self.value(x)), None


class ParallelRecurrence(LinearRecurrence):
    def scan(self, decay, drive):
        shift = 1
        while shift < drive.shape[1]:
            drive = drive + decay * F.pad(drive[:, :-shift], (0, 0, shift, 0))
            decay = decay * F.pad(decay[:, :-shift], (0, 0, shift, 0), value=1.0)
            shift *= 2
        return drive


class Bidirectional(nn.Module):
    """Run each sequence alone at its own length."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        rows = [F.pad(self.gru(row[:n])[0], (0, 0, 0, LENGTH - n)) for row, n in zip(x, lengths.tolist())]
        return torch.stack(rows), None


class PackedBidirectional(Bidirectional):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.gru(packed)[0], batch_first=True, total_length=LENGTH)[0], None


class PaddedBidirectional(Bidirectional):
    def forward(self, x, lengths):
        return self.gru(x)[0], None


def batch(step):
    tokens = torch.randint(1, VOCAB, (3, LENGTH + 1), generator=stream(step))
    return tokens[:, :-1], tokens[:, 1:]


def loss(model, step):
    tokens, labels = batch(step)
    return F.cross_entropy(model(tokens)[0].mT, labels)


def ragged_loss(model, step):
    tokens, labels = batch(step)
    # The first batch comes from a bucket of equal lengths.
    lengths = torch.tensor([4, 6, 5] if step else [6, 6, 6])
    real = torch.arange(LENGTH) < lengths[:, None]
    return F.cross_entropy(model(tokens * real, lengths)[0][real], labels[real])


def left_padded_loss(model, step):
    tokens, labels = batch(step)
    real = torch.arange(LENGTH) >= torch.tensor([0, 2, 1])[:, None]
    return F.cross_entropy(model(tokens * real)[0][real], labels[real])


def tagger(cls, padding_idx=None):
    return partial(Tagger, partial(cls, WIDTH, WIDTH, batch_first=True), padding_idx)


ENTRIES = [
    sound(
        "lstm_loop",
        "The LSTM is a Python loop with its input projection and biases hoisted.",
        run(tagger(LoopedLSTM), loss),
        run(tagger(nn.LSTM), loss),
    ),
    sound(
        "gru_packed",
        "A bidirectional GRU takes a packed batch in place of one sequence at a time.",
        run(partial(Tagger, PackedBidirectional), ragged_loss),
        run(partial(Tagger, Bidirectional), ragged_loss),
    ),
    sound(
        "recurrence_parallel_scan",
        "A gated linear recurrence uses a parallel scan.",
        run(partial(Tagger, ParallelRecurrence), loss, sgd),
        run(partial(Tagger, LinearRecurrence), loss, sgd),
    ),
    faulty(
        "gru_bias_outside_reset",
        "A hand-written GRU adds the hidden bias outside the reset gate.",
        run(tagger(HoistedBiasGRU), loss),
        run(tagger(nn.GRU), loss),
        step=1,
        place="core",
    ),
    faulty(
        "gru_reads_padding",
        "The reverse direction starts in the padding, which first appears in the second batch.",
        run(partial(Tagger, PaddedBidirectional), ragged_loss, sgd),
        run(partial(Tagger, Bidirectional), ragged_loss, sgd),
        step=2,
        place="core",
    ),
    faulty(
        "lstm_padding_row_trains",
        "The embedding is rebuilt without its padding index, so the padding row trains.",
        run(swapped(tagger(nn.LSTM, 0), partial(nn.Embedding, VOCAB, WIDTH), "embed"), left_padded_loss),
        run(tagger(nn.LSTM, 0), left_padded_loss),
        step=1,
        place="embed",
    ),
]
