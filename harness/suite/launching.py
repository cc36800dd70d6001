"""`harness run`, from its options to its exit code."""

import json
import os
import re
import signal
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from harness.model.errors import UsageError, one_line
from harness.report.terminal import print_summary
from harness.suite import resources, standalone
from harness.suite.controller import Controller
from harness.suite.options import Options, resolve
from harness.suite.progress import Progress

INTERRUPTED = 130
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Each is one word, since xdist takes any word that names a file for a path to be sent to other hosts.
_ALWAYS = (
    *(f"--config-file={os.devnull}", "--rootdir=.", "--noconftest", "--assert=plain", "--capture=sys"),
    *("--dist=load", "--max-worker-restart=1000000000"),
)
_WITHOUT_PYTEST_ARGS = (
    *("--disable-plugin-autoload", "-pgradient_harness_plugin", "-pxdist", "-ptimeout"),
    *("-pno:cacheprovider", "-pno:warnings", "-pno:logging"),
    # These only make warnings, and the first collects all garbage five times at the end.
    *("-pno:unraisableexception", "-pno:threadexception"),
)


def launch(given: Mapping[str, Any], pytest_args: Sequence[str], folder: Path) -> int:
    options = resolve(given, folder)
    os.environ.pop("PYTEST_ADDOPTS", None)
    command = json.dumps({"paths": options.paths, "device": options.device, "bare": not pytest_args})
    arguments = [*_ALWAYS, f"--harness-command={command}", *_local_workers(options, given, pytest_args)]
    plugin = _Command(options)
    with _stopping_once():
        code = pytest.main([*arguments, *(pytest_args or _WITHOUT_PYTEST_ARGS)], [plugin])
        return plugin.finish(code)


def _local_workers(options: Options, given: Mapping[str, Any], pytest_args: Sequence[str]) -> list[str]:
    """One by default, so that a crash is survived; none beside other hosts or a debugger, unless asked."""
    names = {argument.partition("=")[0] for argument in pytest_args}
    if names & {"--pdb", "--trace"} or ("--tx" in names and given.get("workers") is None):
        return []
    count = resources.usable_cores() if options.workers == "auto" else int(options.workers)
    return ["--tx=popen"] * count


@contextmanager
def _stopping_once() -> Iterator[None]:
    """SIGTERM, which cancels a CI job, is a Ctrl-C too. A second one must not tear the reports."""

    def stop(*_: Any) -> None:
        _ignore_stop_signals()
        raise KeyboardInterrupt

    previous = [signal.signal(number, stop) for number in _STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(_STOP_SIGNALS, previous):
            signal.signal(number, handler)


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class _Command:
    """A plugin of the controller alone."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._controller: Controller | None = None
        self._progress: Progress | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        _refuse_misplaced(config)
        self._controller = Controller.of(config)
        recorder = self._controller.open(self._options)
        if not config.option.collectonly:
            recorder.require_writable()
        if not standalone.shows_pytest_output(config):
            self._progress = Progress(recorder)
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._controller:
            last_line = report.longreprtext.strip().splitlines()[-1]
            self._controller.abort(f"cannot collect {report.nodeid}: {last_line.removeprefix('E ').strip()}")

    def pytest_runtest_logstart(self) -> None:
        if self._progress:
            self._progress.update()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        if self._controller and isinstance(excinfo.value, UsageError):
            self._controller.abort(str(excinfo.value))
        elif self._controller:
            # A worker's error comes as the text of its traceback.
            text = str(excinfo.value).strip()
            what = text.splitlines()[-1] if text.startswith("Traceback") else one_line(excinfo.value)
            self._controller.abort(f"the run broke down: {what} (add `-- -v` for the traceback)")
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        _ignore_stop_signals()
        if self._progress:
            self._progress.close()
        return (yield)

    def finish(self, pytest_code: int) -> int:
        controller = self._controller
        if controller is None or controller.recorder is None:
            return 2
        conclusion = controller.conclusion
        if conclusion:
            print_summary(conclusion.overview)
            for remark in conclusion.remarks:
                print(remark, flush=True)
        if problem := controller.usage_error or (conclusion and "; ".join(conclusion.errors)):
            raise UsageError(problem)
        if controller.interrupted:
            return INTERRUPTED
        if conclusion:
            return conclusion.overview.exit_code
        if pytest_code == pytest.ExitCode.NO_TESTS_COLLECTED:
            raise UsageError(_why_empty(self._options, controller.config))
        # With no conclusion and no error, pytest was asked only to list something.
        return 0 if pytest_code == pytest.ExitCode.OK else 2


def _refuse_misplaced(config: pytest.Config) -> None:
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        raise UsageError(f"paths go before `--`, not after it: {' '.join(config.args)}")
    for argument in config.invocation_params.args:
        if match := re.match(r"--harness-(?!command)([\w-]+)", str(argument)):
            raise UsageError(f"`harness run` takes {match[0]} as --{match[1]}, before `--`")


def _why_empty(options: Options, config: pytest.Config) -> str:
    filters = [f"--{name} {value}" for name in ("op", "dtype", "check") for value in getattr(options, name)]
    filters += [f"-k {config.option.keyword!r}"] if config.option.keyword else []
    where = ", ".join(options.paths) or "the catalogue"
    advice = f" for {' '.join(filters)}" if filters else "; a backend's file goes to --backend"
    return f"nothing to run: {where} has no case{advice}"
