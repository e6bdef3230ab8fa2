"""The errors that users are meant to see. Each message gives the cause and the remedy."""


class ConfigError(ValueError):
    """The engine cannot start as asked. The command line prints it without a traceback."""


class RequestError(ValueError):
    """One request is invalid. Over HTTP it is a 400 that names `param`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineDeadError(RuntimeError):
    """EngineCore has stopped, so no request can be served."""


class WorkerDiedError(EngineDeadError):
    """A worker in another process has died, frozen or failed, and its group has been ended."""

    def __init__(self, message: str, from_outside: bool = False) -> None:
        super().__init__(message)
        self.from_outside = from_outside  # no request is to blame for an outside cause, like a kill


class EngineNotReadyError(RuntimeError):
    """The engine sleeps, or lacks weights. Over HTTP it is a 503."""
