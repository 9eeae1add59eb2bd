"""Sends requests to S3 through boto3, repeats those that may yet succeed, and raises `OSError` for the rest."""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, TypeVar

from ...parallel_state.errors import Refusal

PATIENCE_S = 300  # A request is repeated for this long, which is half of the default `run.timeout_s`.
FIRST_PATIENCE_S = 10  # A server that has never answered is more likely misnamed than busy.
CONNECTIONS = 16
_FIRST_WAIT_S, _LONGEST_WAIT_S, _LEAST_TRIES = 0.025, 10, 3
_BUSY_CODES = {"RequestTimeout", "ConditionalRequestConflict", "BadDigest", "IncompleteBody", "InternalError"}
_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}
_NO_CREDENTIALS = (
    "no usable credentials for S3 were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or "
    "give the machine a role"
)

T = TypeVar("T")


@dataclass
class _History:
    """All requests of a process share one patience, or each step of cleaning up after an outage would wait anew."""

    has_answered: bool = False
    failing_since: float = math.inf


_connecting, _history = threading.Lock(), _History()


def request(address: object, send: Callable[[Any], T]) -> T:
    """Returns `send(client)`. The SDK's own retries are off, since they miss a connection that drops within a body."""
    failing_since = math.inf
    for tries in count(1):
        try:
            result = _try(address, send)
        except (TimeoutError, _NoCredentials) as error:
            failing_since = min(failing_since, now := time.monotonic())
            _history.failing_since = min(_history.failing_since, now)
            patience_s = PATIENCE_S if _history.has_answered else 0 if error.errno == errno.EACCES else FIRST_PATIENCE_S
            if tries >= _LEAST_TRIES and now - min(failing_since, _history.failing_since) >= patience_s:
                raise OSError(error.errno, f"after {tries} tries, {error.strerror}", str(address)) from None
            # The waits are random, or all ranks would come back at once. A run's seed must not decide them.
            time.sleep(random.SystemRandom().uniform(0, min(_FIRST_WAIT_S * 2 ** min(tries, 20), _LONGEST_WAIT_S)))
        else:
            _history.has_answered, _history.failing_since = True, math.inf
            return result
    raise AssertionError


class _NoCredentials(OSError):
    """The look-up of a machine's role may be throttled, so this is tried again too."""


def _try(address: object, send: Callable[[Any], T]) -> T:
    """Raises `TimeoutError` for whatever may pass by itself."""
    botocore, urllib3 = _libraries(address)
    try:
        with _connecting:
            client = _client(os.getpid())
        return send(client)
    except botocore.ClientError as error:
        _history.has_answered = True
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = str(error.response.get("Error", {}).get("Code", status))[:60]
        if status in (408, 429) or (status >= 500 and status != 501) or code in _BUSY_CODES:
            raise TimeoutError(errno.ETIMEDOUT, f"the server answered {code}") from None
        _history.failing_since = math.inf
        raise _final_error(address, status, code) from None
    except (botocore.NoCredentialsError, botocore.PartialCredentialsError, botocore.CredentialRetrievalError):
        _client.cache_clear()  # A client never looks again.
        raise _NoCredentials(errno.EACCES, _NO_CREDENTIALS) from None
    except (
        botocore.ConnectionError,
        botocore.HTTPClientError,
        botocore.IncompleteReadError,
        urllib3.HTTPError,
    ) as error:
        cause = f"the connection to the server failed with {type(error).__name__}; check AWS_ENDPOINT_URL"
        raise TimeoutError(errno.ETIMEDOUT, cause) from None
    except (botocore.BotoCoreError, ValueError) as error:  # Its text may quote a file of credentials.
        cause = f"boto3 raised {type(error).__name__}; check the AWS_ variables and the files in ~/.aws"
        raise OSError(errno.EINVAL, cause, str(address)) from None


def _final_error(address: object, status: int, code: str) -> OSError:
    """Only the code is shown, since some servers quote the access key in their message."""
    if code == "NoSuchBucket":
        return OSError(errno.ENXIO, "there is no such bucket", str(address))
    if (number := _ERRNOS.get(status, errno.EIO)) in (errno.ENOENT, errno.EEXIST):
        return OSError(number, os.strerror(number), str(address))
    advice = "; check the credentials and the bucket's policy" * (number == errno.EACCES)
    return OSError(number, f"the server answered {code}{advice}", str(address))


def _libraries(address: object) -> tuple[Any, Any]:
    """Returns the modules of their errors."""
    try:
        import botocore.exceptions
        import urllib3.exceptions
    except ImportError:
        raise Refusal(f'{address} needs boto3. In the checkout, run: pip install -e ".[s3]"') from None
    return botocore.exceptions, urllib3.exceptions


@cache
def _client(pid: int) -> Any:
    """Threads share a client. A forked process needs its own, or it would share the connections too."""
    import boto3
    from botocore.config import Config

    return boto3.Session().client(
        "s3",
        config=Config(
            retries={"total_max_attempts": 1},
            max_pool_connections=2 * CONNECTIONS,
            connect_timeout=10,
            tcp_keepalive=True,
            # Not every server knows the SDK's newer checksums. Uploads carry an MD5, which all of them check.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
