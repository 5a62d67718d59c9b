"""Retrying calls to a service, such as S3 or MLflow, until an outage is over."""

import logging
import threading
from collections.abc import Callable
from functools import wraps

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_random

MAX_OUTAGE_SECONDS = 3600  # the services' own clients give up within seconds or minutes
PAUSE_SECONDS = 5

log = logging.getLogger(__name__)


def retry[**Arguments, Result](
    service: str, is_outage: Callable[[Exception], bool]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that repeats a call for up to an hour, while it fails with errors that `is_outage` accepts.

    The call must be safe to repeat. Any other error, and the last one of a longer outage, is raised as it is.
    """

    def should_retry(error: BaseException) -> bool:
        # A process that is exiting waits for its pools' threads, so they must not wait for the service.
        is_exiting = threading._SHUTTING_DOWN  # type: ignore[attr-defined]
        return isinstance(error, Exception) and is_outage(error) and not is_exiting

    def warn_once(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            cause = type(state.outcome.exception()).__name__
            log.warning("%s is not answering (%s). Retrying for up to an hour.", service, cause)

    def decorate(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(call)
        def with_retries(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            # One for each call: tenacity's own decorator has statistics that threads would clear under each other.
            retrying = Retrying(
                retry=retry_if_exception(should_retry),
                stop=stop_after_delay(MAX_OUTAGE_SECONDS),
                wait=wait_random(PAUSE_SECONDS / 2, PAUSE_SECONDS),  # so that workers do not all return at once
                before_sleep=warn_once,
                reraise=True,
            )
            return retrying(call, *arguments, **options)

        return with_retries

    return decorate
