"""Verification of a benchmark's output. A measurement of incorrect output is not reported."""

from runtime.errors import CommandError

MAX_VALUE_LENGTH = 300


class VerificationError(CommandError):
    """A system under test produced incorrect output, or the conditions of a measurement did not hold."""

    def __init__(self, subject: str, *, expected: object, actual: object) -> None:
        super().__init__(
            f"benchmark verification failed for {subject}: "
            f"expected {str(expected)[:MAX_VALUE_LENGTH]}, actual {str(actual)[:MAX_VALUE_LENGTH]}"
        )


def assert_equal(subject: str, *, expected: object, actual: object) -> None:
    """Raises `VerificationError` if the values differ."""
    if actual != expected:
        raise VerificationError(subject, expected=expected, actual=actual)
