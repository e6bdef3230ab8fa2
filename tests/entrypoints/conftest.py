from tests.engine.conftest import force, llm  # noqa: F401
