"""A backend that is only a forward and its pullback, and each optional capability added to it."""

from contextlib import contextmanager

import numpy as np
import pytest

from harness import Backend, Run, UsageError
from harness.backends.self_check import self_check
from harness.backends.torch import TorchBackend
from tests.backends.running import statuses, verdict


class Minimal(Backend):
    ops = {"exp": np.exp}

    def forward(self, fn, call):
        (y,) = call.apply(fn, call.arrays)
        return [y], lambda cotangents: [cotangents[0] * y]


def raising(error):
    def fn(*args):
        raise error

    return fn


def variant(**members):
    return type("Variant", (Minimal,), members)()


def test_a_forward_and_its_pullback_are_enough():
    result = verdict(Minimal(), "exp", dtype="float64")
    assert result.status == "passed"
    assert {statuses(result)[name] for name in ("output", "gradient", "gradcheck", "state")} == {"passed"}


@pytest.mark.parametrize("check", ["forward-mode", "second-order", "layout"])
def test_a_missing_capability_is_unsupported(check):
    assert statuses(verdict(Minimal(), "exp", dtype="float64"))[check] == "unsupported"
    assert verdict(Minimal(), "exp", dtype="float64", checks=(check,)).status == "unsupported"


def test_a_missing_dtype_is_unsupported_and_never_sent():
    result = verdict(variant(ops={"exp": raising(SystemExit)}), "exp", dtype="bfloat16")
    assert (result.status, result.message) == ("unsupported", "Variant has no bfloat16")


def test_a_right_output_without_a_pullback_is_not_a_pass():
    result = verdict(variant(forward=lambda self, fn, call: (call.apply(fn, call.arrays), None)), "exp")
    assert (result.status, statuses(result)["output"]) == ("unsupported", "passed")


def test_a_gradient_of_none_means_zero():
    backend = variant(forward=lambda self, fn, call: (call.apply(fn, call.arrays), lambda cotangents: [None]))
    assert "no gradient reached x at all" in verdict(backend, "exp").message


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_forward_mode_is_judged_where_it_is_offered(factor, status):
    backend = variant(jvp=lambda self, fn, call, tangents: [factor * tangents[0] * fn(*call.arrays)])
    assert statuses(verdict(backend, "exp", dtype="float64"))["forward-mode"] == status


@pytest.mark.parametrize(("factors", "status"), [((1, 1), "passed"), ((2, 1), "failed"), ((1, 2), "failed")])
def test_second_order_is_judged_where_it_is_offered(factors, status):
    def second_order(self, fn, call, cotangents, tangents):
        pushed = tangents[0] * fn(*call.arrays)
        return [factors[0] * cotangents[0] * pushed], [factors[1] * pushed]

    result = verdict(variant(second_order=second_order), "exp", dtype="float64")
    assert statuses(result)["second-order"] == status


def in_memory_order(x):
    return np.exp(x.ravel("K")).reshape(x.shape)


@pytest.mark.parametrize(
    ("strides", "fn", "status"),
    [(True, np.exp, "passed"), (True, in_memory_order, "failed"), (False, in_memory_order, "unsupported")],
)
def test_only_a_backend_that_declares_strides_is_sent_them(strides, fn, status):
    assert statuses(verdict(variant(strides=strides, ops={"exp": fn}), "exp"))["layout"] == status


@pytest.mark.parametrize(
    ("error", "members", "status"),
    [
        (RuntimeError("no kernel"), {}, "failed"),
        (NotImplementedError("no kernel"), {}, "unsupported"),
        (RuntimeError("no kernel"), {"is_unsupported": lambda self, error: True}, "unsupported"),
    ],
)
def test_an_exception_fails_unless_it_means_not_implemented(error, members, status):
    result = verdict(variant(ops={"exp": raising(error)}, **members), "exp")
    assert result.status == status
    assert "no kernel" in result.message


@pytest.mark.parametrize(
    ("error", "pinned", "status"),
    [
        (KeyError(), (), "passed"),
        (KeyError(), ("softmax",), "failed"),
        (NotImplementedError(), (), "unsupported"),
    ],
)
def test_how_a_refusal_of_invalid_input_is_judged(error, pinned, status):
    backend = variant(ops={"softmax": lambda x, dim: raising(error)()}, pinned_errors=pinned)
    assert verdict(backend, "softmax", "axis_out_of_range").status == status


def test_an_output_on_another_device_fails():
    def forward(self, fn, call):
        return Run(*Minimal.forward(self, fn, call), devices=["cpu"])

    backend = variant(forward=forward, devices=("npu:1",))
    assert "is on cpu, not npu:1" in verdict(backend, "exp", device="npu:1").message


def test_a_write_into_the_backends_own_copy_is_seen_through_read_back():
    def forward(self, fn, call):
        outputs, pullback = Minimal.forward(self, fn, call)
        return Run(outputs, pullback, lambda: ([np.zeros_like(call.arrays[0])], outputs, []))

    result = verdict(variant(forward=forward), "exp")
    assert statuses(result)["state"] == "failed"
    assert "the input x" in result.message


def test_every_call_happens_inside_the_session():
    events = []

    @contextmanager
    def session(self, device):
        events.append(device)
        yield
        events.append("left")

    verdict(variant(session=session, ops={"exp": lambda x: events.append("call") or np.exp(x)}), "exp")
    assert (events[0], set(events[1:-1]), events[-1]) == ("cpu", {"call"}, "left")


@pytest.mark.parametrize("declared", [{"precision": {"exp": "float16"}}, {"slack": {"exp": 10_000}}])
def test_a_declared_approximation_passes_and_the_result_says_so(declared):
    rough = {"exp": lambda x: np.exp(x).astype(np.float16).astype(x.dtype)}
    assert verdict(variant(ops=rough), "exp").status == "failed"
    result = verdict(variant(ops=rough, **declared), "exp")
    assert result.status == "passed"
    assert "declared" in result.notes[0]


def test_the_self_check_passes_a_sound_set_up():
    assert self_check(Minimal(), "cpu", ["float64", "float32", "int64", "bool"]) is None


def test_the_self_check_asks_for_echo_where_forward_takes_no_python_function():
    backend = variant(forward=lambda self, fn, call: fn.launch())
    assert "define `echo`" in self_check(backend, "cpu", ["float32"])


def test_the_self_check_blames_an_echo_that_raises():
    with pytest.raises(UsageError, match="raised OSError: no driver"):
        self_check(variant(echo=raising(OSError("no driver"))), "cpu", ["float32"])


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_broken_set_up_stops_the_run_before_any_kernel_is_blamed(project):
    project.write(
        "narrow.py",
        "import harness, numpy as np\n"
        "class Narrow(harness.Backend):\n"
        "    ops = {'exp': np.exp}\n"
        "    def forward(self, fn, call):\n"
        "        return call.apply(fn, [each.astype('float32') for each in call.arrays]), None\n",
    )
    code, text = project.run("--backend", "narrow.py:Narrow", "--dtype", "float64")
    assert code not in (0, 1)
    assert "fails its self-check" in text
    assert not (project.folder / "reports" / "failures").exists()


def test_a_kernel_may_rely_on_the_alignment_of_torchs_own_storage():
    addresses = []

    def exp(x):
        addresses.append(x.untyped_storage().data_ptr())
        return x.exp()

    class Loading(TorchBackend):
        ops = {"exp": exp}

    assert verdict(Loading(), "exp", "partial_block", "float64").status == "passed"
    assert len(addresses) > 10 and not any(each % 64 for each in addresses)
