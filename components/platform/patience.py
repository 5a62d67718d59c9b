"""Waiting out a time when MLflow cannot be reached."""

import logging
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import requests
from mlflow.exceptions import MlflowException

# MLflow's own client gives up after about four minutes.
PATIENCE_SECONDS, PAUSE_SECONDS = 3600, 5

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


def patient(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a call that may be repeated. What MLflow refuses is not tried again."""

    @wraps(call)
    def patiently(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        deadline, warned = time.monotonic() + PATIENCE_SECONDS, False
        while True:
            try:
                return call(*arguments, **options)
            except (MlflowException, requests.ConnectionError, requests.Timeout) as error:
                refused = isinstance(error, MlflowException) and error.get_http_status_code() < 500
                if refused or time.monotonic() > deadline:
                    raise
                if not warned:
                    log.warning("MLflow is not answering (%s). Logging waits for it.", type(error).__name__)
                    warned = True
                time.sleep(PAUSE_SECONDS)

    return patiently
