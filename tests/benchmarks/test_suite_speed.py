"""What the suite costs: an item beside an empty one, two workers beside one, and ten times the items.

Each figure is printed, and kept in the benchmark's `extra_info`. The last two take some minutes each.
"""

import json
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.catalogue.inventory import CASE_SETS

CATALOGUE = Path(__file__).parents[2] / "cases"
ITEMS = sum(len(each.dtypes(case)) for each in CASE_SETS for case in each.cases)
# Times each item from before its set-up to after its teardown, with the two kinds taking turns.
STOPWATCH = """
import json, time, pytest

seconds = {"CaseItem": [], "Function": []}

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    cases, empty = ([each for each in session.items if type(each).__name__ == kind] for kind in seconds)
    starts = range(0, len(cases), 100)
    session.items = [each for at in starts for each in cases[at : at + 100] + empty[at : at + 100]]
    return (yield)

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    started = time.process_time()
    yield
    seconds[type(item).__name__].append(time.process_time() - started)
    return True

def pytest_sessionfinish():
    with open("seconds.json", "w") as file:
        json.dump(seconds, file)
"""
EMPTY = f"import pytest\n\n@pytest.mark.parametrize('index', range({ITEMS}))\ndef test(index): pass\n"
MANY = """
from harness import reference
from harness import Case, cases, normal

neg_cases = cases(reference.neg, **{{f"case{{index}}": Case(normal(4)) for index in range({count})}})
"""


def test_an_item_beside_an_empty_one(benchmark, project, note):
    project.write("stopwatch.py", STOPWATCH)
    project.write("test_empty.py", EMPTY)
    arguments = ["-pstopwatch", "-pno:cacheprovider", "-q", "--tb=no", CATALOGUE, "test_empty.py"]
    process = project.start(*arguments, module="pytest", env={"OMP_NUM_THREADS": "1"})
    benchmark.pedantic(process.communicate)
    seconds = json.loads((project.folder / "seconds.json").read_text())
    item, empty = (1e3 * sum(each) / len(each) for each in seconds.values())
    assert len(seconds["CaseItem"]) >= ITEMS
    note(items=len(seconds["CaseItem"]), item_ms=item, empty_ms=empty, ratio=item / empty)


def watch(project, *arguments):
    """The seconds that `harness run` takes, and a worker's MB, sampled from its first item."""
    started, megabytes = time.perf_counter(), []
    process = project.start("run", *arguments)
    assert process.stdout.readline().startswith("Checking")
    worker = psutil.Process(process.pid).children()[0]
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE and not (project.folder / "reports/junit.xml").exists():
            megabytes.append(worker.memory_info().rss / 1e6)
            time.sleep(0.25)
    process.communicate()
    seconds = time.perf_counter() - started
    assert not project.record()["partial"]
    (project.folder / "reports").rename(project.folder / f"reports{started}")
    return seconds, megabytes


def test_two_workers_beside_one(benchmark, project, note):
    one, _ = watch(project, "-n", "1")
    two, _ = benchmark.pedantic(watch, [project, "-n", "2"])
    note(one_worker_s=one, two_workers_s=two, speed_up=one / two)


def test_ten_times_the_items(benchmark, project, note):
    """On a tiny op, so that it is the suite's own time that is seen."""
    arguments = ["many.py", "--dtype", "float32", "--check", "output"]
    project.write("many.py", MANY.format(count=ITEMS))
    small, few = watch(project, *arguments)
    project.write("many.py", MANY.format(count=10 * ITEMS))
    large, many = benchmark.pedantic(watch, [project, *arguments])
    note(items=ITEMS, seconds=small, ten_times_s=large, ratio=large / small)
    note(peak_mb=max(few), ten_times_first_mb=many[4], ten_times_peak_mb=max(many))
