"""The exceptions that gptbert raises on purpose."""


class UsageError(ValueError):
    """A mistake in settings or input. The message names the cause and the remedy."""


class DivergedError(RuntimeError):
    """Training stopped because the loss, the gradients or the weights were no longer finite."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)
