"""The ops that only CUDA has kernels for, on stand-ins: each is judged, or else is unproved for a reason."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchgen
from torch.utils._pytree import tree_map_only

from harness.auditing import blocks, ops
from harness.auditing.schemas import flat, schema_of
from tests.auditing.cuda_calls import CALLS, STARTS, Call, constant, direct, heads, packed, rnn, sdpa
from tests.auditing.cuda_kernels import KERNELS, installed
from tests.auditing.planting import failing, passing, unproved, wrong

# They compute nothing to compare, and the audit lets them by.
IDLE = {
    r"record_stream|_use_(cudnn|miopen)_ctc_loss": "it gives no tensor",
    r"_cudnn_rnn_flatten_weight": "it moves the weights into one buffer, which `_cudnn_rnn` is judged with",
    r"_cudnn_init_dropout_state": "its result is an opaque random state",
}
# A step that calls one of these is unproved.
NO_REFERENCE = {
    r"miopen_(?!batch_norm).*": "it runs only on ROCm",
    r"_cslt_.*|_(to_)?sparse_semi_structured.*": "its 2:4 sparse format is private to the kernel",
    r".*int4pack.*|_mixed_dtypes_linear": "its packed weights have a layout that is private to the kernel",
    r"_scaled_grouped_mm.*|_scaled_mm_v2|.*\.quantized": "it is a product in float8, with scales",
    r"_philox_.*|_fill_mem_eff_dropout_mask_": "it gives the stream of one particular generator",
    r"_fused_dropout|_triton_.*": "no function of torch.nn calls it",
    r"_flash_attention_forward_no_dropout_inplace": "it is for inference from a paged cache",
}


def only_on_cuda():
    """The ops of PyTorch's table that have a kernel for CUDA, and neither one for the CPU nor a composite."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    for entry in table.read_text().split("\n- func: ")[1:]:
        keys = " ".join(re.findall(r"^ {4}([\w, ]+):", entry, re.MULTILINE))
        if re.search(r"\bCUDA\b", keys) and not re.search(r"\bCPU\b|Composite\w+Autograd(?!Nested)", keys):
            yield entry.partition("(")[0]


def listed(name, reasons):
    return any(re.fullmatch(rf"({pattern})(\.\w+)?", name) for pattern in reasons)


def test_every_op_that_only_cuda_has_is_judged_or_listed():
    # `test_a_sound_kernel_passes` shows that each of these met its reference. An `out=` form shares it.
    judged = {name for call in CALLS.values() for name in call.names}
    names = {re.sub(r"[._]out$", "", name) for name in only_on_cuda()}
    assert {"_cudnn_rnn", "batch_norm_stats", "mm.dtype"} <= names
    assert {name for name in names - judged if not listed(name, IDLE | NO_REFERENCE)} == set()
    assert [name for name in judged if listed(name, IDLE | NO_REFERENCE)] == []
    unused = [pattern for pattern in IDLE | NO_REFERENCE if not any(listed(x, [pattern]) for x in names)]
    # An older release lacks some of the ops.
    assert unused == [] or torch.__version__ < "2.13"
    assert [name for name in names if schema_of(Call(name, ()).op).idle != listed(name, IDLE)] == []


def label(name):
    return f"aten.{name.partition('.')[0]}"


def by_cost(key):
    """With a kernel overridden, a decomposition runs in the clean process, which takes seconds to start."""
    return (
        pytest.param(key, marks=pytest.mark.slow) if re.match(r"rms|softmax|\w+-norm(?!-eval)", key) else key
    )


@pytest.mark.parametrize("key", list(map(by_cost, CALLS)))
def test_a_sound_kernel_passes(key):
    with installed():
        audit = passing(CALLS[key].step())
    passed = {entry.op for entry in audit.entries if entry.passed and entry.references}
    assert set(map(label, CALLS[key].names)) <= passed


def spoiled(name, position, factor):
    """The stand-in, with one of its results scaled. Running statistics count after those that it returns."""

    def kernel(*args, **kwargs):
        returned, schema = KERNELS[name](*args, **kwargs), schema_of(Call(name, ()).op)
        schema.results(schema.given(args, kwargs), returned)[position].mul_(factor)
        return returned

    return installed({name: kernel})


# The positions of the results that are spoiled in turn, in the forward and in the backward.
FAULTS = {
    "flash": ([0], [0, 1, 2]),
    "flash-dropout": ([], [0]),
    "efficient": ([0], [0, 3]),
    "cudnn": ([0], [0]),
    "flash-packed": ([0], [0]),
    "flash-direct-dropout": ([0], [2]),
    "efficient-lower-right": ([0], [0, 3]),
    "cudnn-direct": ([0], [0]),
    "lstm": ([0, 1, 2], [0, 1, 2, 3, 6]),
    "lstm-half": ([0], [18]),
    "gru": ([1], [6]),
    "lstm-cell": ([0, 1, 2], [0, 1, 2]),
    "gru-cell": ([0, 1], [0, 1, 2, 3, 4]),
    "ctc": ([0, 1], []),
    "grid-sampler": ([0], [0, 1]),
    "cudnn-norm": ([0, 2, 5], [0, 1]),
    "sync-stats": ([0, 1], []),
    "sync-counts": ([0, 1, 2, 3], []),
    "sync-reduce": ([0, 1, 2, 3], []),
    "rms": ([0, 1], [0, 1]),
}
_SPOILED = {CALLS[key].name for key in FAULTS}
FAULTS |= {key: ([0], [0]) for key, call in CALLS.items() if call.name not in _SPOILED and "half" not in key}


@pytest.mark.slow
@pytest.mark.parametrize("key", FAULTS)
def test_a_wrong_result_fails(key):
    call = CALLS[key]
    for name, positions in zip(call.names, FAULTS[key]):
        for position in positions:
            with spoiled(name, position, 1.001 if call.args[0].dtype == torch.float32 else 1.25):
                assert wrong(failing(call.step()))[0][0] == label(name), position


@pytest.mark.parametrize("key", ["flash", "efficient", "cudnn"])
def test_a_doubled_query_gradient_fails(key):
    call = CALLS[key]
    with spoiled(call.backward, 0, 2):
        assert wrong(failing(call.step())) == [(label(call.backward), "", "backward")]


@pytest.mark.parametrize(("key", "other"), [("flash", "cudnn"), ("efficient-causal", "flash")])
def test_a_causal_mask_in_the_other_corner_fails(key, other):
    call = replace(CALLS[key], backward=None)

    def kernel(*args):
        causal = (0.0, True) if other == "flash" else (None, True, 0.0, True)
        return KERNELS[sdpa(other).name](*args[:3], *causal)[0], *KERNELS[call.name](*args)[1:]

    with installed({call.name: kernel}):
        failing(call.step())


def _described(results):
    return [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in flat(results)]


def test_the_stand_ins_give_the_shapes_and_dtypes_of_the_meta_kernels():
    compared = set()

    def comparing(name):
        def kernel(*args, **kwargs):
            returned, op = KERNELS[name](*args, **kwargs), Call(name, ()).op
            meta = torch._decomp.meta_table.get(op) or torch._decomp.decomposition_table.get(op)
            # That meta kernel leaves out an argument of its schema.
            if meta and name != "_efficient_attention_backward":
                args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
                own, expected = _described(returned), _described(meta(*args, **kwargs))
                if name == "_cudnn_rnn":
                    # The size of the reserve is cuDNN's choice, and without `cx` there is no `cy`.
                    own, expected = (x[: 2 + (args[5] is not None)] for x in (own, expected))
                assert own == expected, name
                compared.add(name)
            return returned

        return kernel

    names = [name for name in KERNELS if re.search("attention|rnn|cell|(cudnn_batch|layer|rms)_norm", name)]
    with installed({name: comparing(name) for name in names}):
        for key, call in CALLS.items():
            # The LSTM cell's meta kernel raises without biases.
            if call.name in names and key != "lstm-cell-half":
                call.step()()
    assert len(compared) >= 12


@pytest.mark.slow
@pytest.mark.parametrize("key", ["flash", "cudnn", "flash-window", "flash-packed", "efficient-lower-right"])
def test_attention_is_cut_into_blocks_in_each_layout(key, monkeypatch):
    """A key that several heads share must stay with them all."""
    monkeypatch.setattr(blocks, "_MUCH", 1)
    monkeypatch.setattr(blocks, "_HAS_CORNER", 1)
    monkeypatch.setattr(blocks, "_WORTH_CUTTING", 1.0)
    with installed():
        passing(CALLS[key].step())
    with spoiled(CALLS[key].backward, 1, 2):
        assert "this is the block" in failing(CALLS[key].step()).result.message


def test_an_rnn_is_run_again_with_the_reserve_that_it_had(monkeypatch):
    monkeypatch.setattr(ops, "_SMALL", 0)
    with installed():
        passing(CALLS["lstm"].step(torch.zeros_like))


def test_an_rnn_that_was_given_zeros_is_run_again_with_its_own_weights():
    x, weights, stride, _, hx, cx, *options = CALLS["lstm"].args
    weights = [weight * (weight.ndim == 2) for weight in weights]
    buffer = torch.cat([weight.flatten() for weight in weights])
    with installed():
        passing(Call("_cudnn_rnn", (x * 0, weights, stride, buffer, hx * 0, cx * 0, *options)).step())


ALIBI = {"alibi_slopes": constant(4), "backward": False}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (rnn(2, layers=2, p=0.5), "_cudnn_rnn .*dropout mask that it does not show"),
        (rnn(2, projected=4), "_cudnn_rnn .*takes proj_size"),
        (direct("flash", *packed(), *STARTS, 0.25, True, False), "dropout mask that it does not show"),
        (
            direct("flash", *heads(8, 8, last=True), None, None, 8, 8, 0.0, True, False, **ALIBI),
            "alibi_slopes",
        ),
    ],
    ids=["rnn-dropout", "projection", "packed-dropout", "alibi"],
)
def test_a_call_that_no_reference_takes_is_unproved_even_beside_one_that_passes(call, reason):
    steps = next(other for other in CALLS.values() if other.name == call.name).step(), call.step()
    with installed():
        unproved(lambda: [step() for step in steps], reason)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        (
            Call("_mixed_dtypes_linear", (constant(2, 4), torch.ones(4, 3).byte(), constant(3))),
            lambda x, *_: +x,
        ),
        (Call("_triton_scaled_dot_attention", tuple(heads(4, 4))), lambda query, *_: 2 * query),
    ],
    ids=["plain", "random"],
)
def test_an_op_with_no_reference_is_unproved(call, kernel):
    with installed({call.name: kernel}):
        unproved(call.step(), f'{label(call.name)} .*skip=\\["{label(call.name)}"\\]')


@pytest.mark.slow
def test_explaining_a_wrong_rnn_keeps_its_weights_and_their_buffer_equal(explaining):
    agreed = []

    def kernel(x, weights, stride, buffer, *rest):
        agreed.append(torch.equal(torch.cat([weight.flatten() for weight in weights]), buffer))
        y, *others = KERNELS["_cudnn_rnn"](x, weights, stride, buffer, *rest)
        return y * 1.01, *others

    with installed({"_cudnn_rnn": kernel}):
        failing(replace(rnn(2), backward=None).step())
    assert all(agreed)
