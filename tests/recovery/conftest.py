from contextlib import ExitStack

import pytest

from tests.stack import Stack


@pytest.fixture
def start(tmp_path):
    """Starts a stack of the test's own, with the shortest lease that there is."""
    with ExitStack() as cleanup:

        def start(hosts=1, verifiers=1, deliveries=1, **settings):
            stack = cleanup.enter_context(Stack(tmp_path, **{"lease": 2} | settings))
            cleanup.callback(
                lambda: [print(f"--- {each.log.name}\n{each.output()[-3000:]}") for each in stack.services]
            )
            return stack.start(hosts, verifiers, deliveries)

        yield start


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"
