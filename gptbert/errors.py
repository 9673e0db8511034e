"""The exceptions that gptbert raises on purpose."""


class UsageError(ValueError):
    """A mistake in settings or input. The message names the cause and the remedy."""


class ChangedRunError(UsageError):
    """The folder holds another run than the one asked for."""


class DivergedError(RuntimeError):
    """Training stopped because the loss, the gradients or the weights were no longer finite."""


class Interrupted(SystemExit):
    """A run was stopped by SIGTERM or Ctrl-C, and can be resumed. Unless it is caught, the process exits with 75."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 75  # EX_TEMPFAIL: try again


def require(condition: object, message: str, error: type[UsageError] = UsageError) -> None:
    if not condition:
        raise error(message)
