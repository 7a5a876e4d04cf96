"""The errors that carry the work so far."""

from typing import Any


def with_result(error: BaseException, result: Any) -> BaseException:
    """It may be the user's own exception, which can be frozen or have a `result` already."""
    if vars(error).get("result") is None:
        vars(error)["result"] = result
    return error


class CarriesResult(BaseException):
    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class DivergedError(CarriesResult, RuntimeError):
    """A run diverged, or every run of a sweep did. `.result` holds the work so far."""


class SaveError(OSError, CarriesResult):
    """A checkpoint could not be written. `.result` holds the work so far."""


class Interrupted(CarriesResult, KeyboardInterrupt):
    """Ctrl-C stopped the work. `.result` is the `Result` or the `Sweep` so far."""
