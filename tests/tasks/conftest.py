import json

import pytest


@pytest.fixture
def check(project):
    def run(task_text, solution_text, *options):
        project.write("my task.py", task_text)
        project.write("solution.py", solution_text)
        return project.harness("check", "my task.py", "solution.py", *options)

    return run


@pytest.fixture
def record(check):
    def run(*arguments):
        code, text = check(*arguments, "--json")
        found = json.loads(text.splitlines()[0])
        assert found["exit_code"] == code
        return found

    return run
