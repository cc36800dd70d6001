from tests.suite.conftest import project

__all__ = ["project"]
