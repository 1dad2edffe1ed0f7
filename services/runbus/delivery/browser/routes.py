from starlette.routing import Route


def public_routes() -> list[Route]:
    """Files that any site may load."""
    return []


def dev_routes() -> list[Route]:
    """Served under `runbus dev` only."""
    return []
