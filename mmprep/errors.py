"""The failures that are not our bugs. Any other exception keeps its traceback."""

from typing import Literal

Reason = Literal[
    "bad_json",
    "bad_encoding",
    "bad_record",
    "placeholder_mismatch",
    "remote_media",
    "missing_media",
    "truncated_media",
    "bad_media",
    "unsupported_media",
    "template",
    "no_target",
    "too_large",
    "too_long",
    "timeout",
    "unreachable",
    "crash",
    "out_of_memory",
]


class SettingsError(Exception):
    """Wrong usage, found before any work starts. The message names the setting and a fix."""


class RunError(Exception):
    """The run cannot finish: too many rejects, a damaged folder, a worker that died."""


class BadSample(Exception):
    """One record cannot be used. The stage adds its origin, records it and goes on."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def cause_of(error: BaseException, longest: int = 300) -> str:
    """Another library's error on one line, to quote in a message."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:longest]
