"""Retrying a request after a rate limit or a dropped connection."""

import errno
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx2
from huggingface_hub.errors import OfflineModeIsEnabled

from common.errors import first_line

T = TypeVar("T")
PAUSES = (0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)  # seconds; the Hub's limits last 5 minutes
PASSING = (408, 425, 429, 500, 502, 503, 504)
UNREACHABLE = (
    ConnectionRefusedError,
    socket.gaierror,
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.ProxyError,
)


def retried(request: Callable[[], T], is_known_up: bool) -> T:
    """Retry temporary failures. Fail at once if the server never answered: we may be offline."""
    for pause in PAUSES:
        try:
            return request()
        except Exception as error:  # the Hub client and its HTTP library raise many types
            if not _may_pass(error, is_known_up):
                raise
            print(f"{first_line(error)}. Trying again in {pause} s.", file=sys.stderr)
            time.sleep(pause)
            is_known_up = True
    return request()


def _may_pass(error: BaseException, is_known_up: bool) -> bool:
    causes = list(causes_of(error))
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return status in PASSING
        local = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
        if isinstance(cause, OfflineModeIsEnabled) or getattr(cause, "errno", None) in local:
            return False
    unreachable = any(isinstance(cause, UNREACHABLE) for cause in causes)
    return not isinstance(error, ValueError) and (is_known_up or not unreachable)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
