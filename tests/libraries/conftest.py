"""Runs each test in a process of its own, so that a crash or a hang loses only that test."""

import faulthandler
import multiprocessing
import resource
import signal
import time
import traceback

import pytest
import torch

import harness

CPU_SECONDS = 60
# A deadlock uses no processor time.
WALL_SECONDS = 300


@pytest.fixture(scope="session", autouse=True)
def warm_imports():
    """What the first check imports is imported once, and not again in each fork."""
    torch.set_num_threads(1)
    harness.check(torch.tanh, torch.linspace(-1, 1, 6), reference=lambda x: 2 * torch.sigmoid(2 * x) - 1)


def run_test(test, arguments, connection):
    faulthandler.register(signal.SIGXCPU, file=2, chain=True)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 5))
    torch.manual_seed(0)
    failure = None
    try:
        test(**arguments)
    except (Exception, pytest.fail.Exception) as error:
        is_verdict = isinstance(error, harness.VerificationError)
        failure = f"{type(error).__name__}: {error}" if is_verdict else traceback.format_exc()
    connection.send((failure, time.process_time()))


def pytest_pyfunc_call(pyfuncitem):
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=run_test, args=(pyfuncitem.obj, arguments, sender)
    )
    process.start()
    sender.close()
    try:
        failure, seconds = receiver.recv() if receiver.poll(WALL_SECONDS) else ("the process hangs", None)
    except EOFError:
        process.join()
        failure, seconds = f"the process ends with code {process.exitcode}", None
    finally:
        process.kill()
        process.join()
    pyfuncitem.user_properties.append(("cpu_seconds", seconds))
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
