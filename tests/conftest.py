import pytest


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failing test shows the end of its services' logs."""
    report = yield
    if report.failed and (stack := getattr(item, "funcargs", {}).get("stack")):
        for service in getattr(stack, "services", ()):
            report.sections.append((service.log.name, service.output()[-3000:]))
    return report
