from tests.server.conftest import client, server  # noqa: F401
