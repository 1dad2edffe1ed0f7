from tests.models.conftest import provider

__all__ = ["provider"]
