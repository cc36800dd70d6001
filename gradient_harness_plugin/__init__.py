"""The pytest plugin. It is loaded into every pytest run, so it imports nothing until it meets a case.

It lies outside the package, because the project under test may have its own module called `harness`.
"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness", "gradient harness")

    def add(name: str, metavar: str, help: str, action: str = "store") -> None:
        group.addoption(f"--harness-{name}", metavar=metavar, help=help, action=action)

    add("backend", "B", "a built-in name, file.py:Class, module:Class or an entry point", "append")
    add("device", "D", "a device that must be present (default: each one that is)", "append")
    add("dtype", "T", "run only this dtype", "append")
    add("op", "NAME", "run only this op", "append")
    add("check", "NAME", "run only this check", "append")
    add("level", "LEVEL", "quick, standard or thorough")
    add("known", "FILE", "a known-issues file, beside the backend's own", "append")
    add("draft-known", "FILE", "add an entry to FILE for each failure, with the reason left to you")
    add("seed", "N", "the seed of the inputs (default: 0)")
    add("out", "DIR", "where reports and saved failures go (default: reports)")
    add("timeout", "SECONDS", "end a worker that spends longer on one item")
    add("shard", "I/N", "run the I-th of N parts, from 1")
    add("cases", "PATH", "where the ops of saved failures are defined, if they are your own", "append")

    def flag(name: str, dest: str, value: bool, help: str) -> None:
        group.addoption(
            f"--harness-{name}", dest=f"harness_{dest}", action="store_const", const=value, help=help
        )

    flag("strict", "strict", True, "overrule strict=False, and fail on inconclusive cases and stale entries")
    flag("no-strict", "strict", False, "let cases pass although an op of yours had no number compared")
    flag("resume", "resume", True, "go on from the checkpoint")
    # What a process of `harness run` must know before it can ask the controller, as JSON.
    group.addoption("--harness-command", help="==SUPPRESS==")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    # Before pytest 9, a plugin that is loaded late leaves its options without values.
    if config.getoption("harness_strict", None):
        _be_strict_everywhere(config)
    if config.getoption("harness_command", None):
        from harness.suite import standalone

        standalone.configure(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Any) -> None:
    if _name_is_ours():
        from harness.suite.cluster import Cluster

        config.pluginmanager.register(Cluster(config, specs), "harness-cluster")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> list[pytest.Item] | None:
    # Nothing can be a CaseSet until its module has been imported.
    module = sys.modules.get("harness.model.case")
    if module is None or type(obj) is not getattr(module, "CaseSet", None) or name.startswith("_"):
        return None
    from harness.suite.worker import Worker

    return Worker.of(collector.config).items_for(collector, obj)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.match("T_*.pt") and _was_asked_for(file_path, parent) and _name_is_ours():
        from harness.failures import regression

        return regression.collect_file(file_path, parent)
    return None


def _name_is_ours() -> bool:
    """Whether `import harness` gives this package, and not a module of the project under test."""
    spec = importlib.util.find_spec("harness")
    ours = Path(__file__).resolve().parent.with_name("harness")
    return bool(spec and spec.origin and Path(spec.origin).resolve().parent == ours)


def _be_strict_everywhere(config: pytest.Config) -> None:
    if not _name_is_ours():
        raise pytest.UsageError(
            "--harness-strict needs gradient-harness, which this project's `harness` hides"
        )
    from harness.model import strictness

    before, strictness.everywhere = strictness.everywhere, True
    config.add_cleanup(lambda: setattr(strictness, "everywhere", before))


def _was_asked_for(saved: Path, parent: pytest.Collector) -> bool:
    """Saved failures run as tests wherever they are kept, but not where a run has merely left them."""
    if parent.config.args_source == pytest.Config.ArgsSource.INVOCATION_DIR:
        return False
    named = next(filter(parent.session.isinitpath, (saved, *saved.parents)), None)
    if named is None or named == parent.config.rootpath:
        return False
    run_folder = saved.parent.parent.parent
    return not (named in run_folder.parents and (run_folder / "results.json").exists())
