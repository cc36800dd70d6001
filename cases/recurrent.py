from harness import Case, Invalid, normal
from harness.reference.recurrent import gru, gru_cell, lstm, lstm_cell

from ._aligned import fast
from ._catalogue import cases


def parameters(gates, features, hidden, biases=True):
    weights = [normal(gates * hidden, width, std=width**-0.5) for width in (features, hidden)]
    return weights + [normal(gates * hidden, std=0.5)] * 2 * biases


def state(gates, *shape):
    return [normal(*shape)] * 2 if gates == 4 else normal(*shape)


def cell_cases(op, gates):
    def tensors(batch, features, hidden, biases=True, std=1.0):
        x = normal(batch, features, std=std)
        return x, state(gates, batch, hidden), *parameters(gates, features, hidden, biases)

    return cases(
        op,
        plain=Case(*tensors(3, 4, 5)),
        square_without_biases=Case(*tensors(3, 3, 3, biases=False)),
        partial_block=Case(*tensors(2, 3, 35)),
        aligned=fast(*tensors(16, 16, 16)),
        saturated=Case(*tensors(4, 3, 4, std=8)),
        sizes_of_one=Case(*tensors(1, 1, 1)),
        empty_batch=Case(*tensors(0, 3, 2)).only("float32"),
        batch_mismatch=Invalid(normal(2, 4), *tensors(3, 4, 5)[1:]),
        feature_mismatch=Invalid(normal(3, 2), *tensors(3, 4, 5)[1:]),
    )


def layer_cases(op, gates):
    def layers(length, batch, features, hidden, kind=Case, **changed):
        options = {
            "has_biases": True,
            "num_layers": 1,
            "bidirectional": False,
            "batch_first": False,
        } | changed
        ways = 1 + options["bidirectional"]
        widths = [features] * ways + [ways * hidden] * ways * (options["num_layers"] - 1)
        params = [
            each for width in widths for each in parameters(gates, width, hidden, options["has_biases"])
        ]
        x = normal(batch, length, features) if options["batch_first"] else normal(length, batch, features)
        return kind(x, state(gates, len(widths), batch, hidden), params, **options)

    return cases(
        op,
        plain=layers(4, 2, 3, 5),
        two_layers_both_ways=layers(3, 2, 3, 2, num_layers=2, bidirectional=True).only("float64", "float32"),
        batch_first_without_biases=layers(3, 3, 3, 3, batch_first=True, has_biases=False),
        both_ways=layers(3, 2, 2, 3, bidirectional=True),
        aligned=layers(2, 16, 16, 16, fast),
        long=layers(19, 1, 2, 3).only("float32"),
        one_step=layers(1, 3, 2, 2),
    )


lstm_cell_cases = cell_cases(lstm_cell, 4)
gru_cell_cases = cell_cases(gru_cell, 3)
lstm_cases = layer_cases(lstm, 4)
gru_cases = layer_cases(gru, 3)
