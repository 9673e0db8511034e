"""The exceptions that gptbert raises on purpose."""

from collections.abc import Iterable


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


def require_unicode(texts: Iterable[str]) -> None:
    """A Python string can hold a lone surrogate, which is no character. Tokenizers fail on one without saying why."""
    for text in texts:
        try:
            str.encode(text)
        except UnicodeEncodeError as error:
            code, excerpt = ord(text[error.start]), text[max(0, error.start - 30) : error.start + 30]
            cause = (
                f"the byte 0x{code - 0xDC00:X}, which is not UTF-8; convert the text, or set the terminal, to UTF-8"
                if 0xDC80 <= code <= 0xDCFF  # how Python passes on such a byte, in a command-line argument for one
                else f"U+{code:X}, half of a surrogate pair, as when an emoji is cut in two; remove or replace it"
            )
            raise UsageError(f"The text {excerpt!r} is not valid Unicode: it holds {cause}.") from None
