from harness import Case, cases, normal, reference
from harness.backends.torch import TorchBackend
from harness.bench import passes
from tests.bench.kernels import with_backward


def test_each_pass_ends_by_waiting_for_the_device(monkeypatch):
    events = []
    monkeypatch.setattr(passes, "wait", lambda device: events.append("wait"))
    kernel = with_backward(
        lambda x: events.append("forward") or x.tanh(), lambda g: events.append("backward")
    )
    call = cases(reference.tanh, small=Case(normal(4))).build("small", "float32")
    backward = passes.ResidentPasses(TorchBackend(), kernel, call).prepare_backward()
    assert (events[0], events[-1]) == ("forward", "wait")
    events.clear()
    backward()
    assert events == ["backward", "wait"]


def test_a_torch_backend_with_its_own_forward_is_timed_through_it():
    class Wrapped(TorchBackend):
        def forward(self, fn, call):
            return super().forward(fn, call)

    assert (passes.keeps_tensors(TorchBackend()), passes.keeps_tensors(Wrapped())) == (True, False)
