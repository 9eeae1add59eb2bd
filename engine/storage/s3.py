"""Sends requests to S3 through boto3, repeats those that may yet succeed, and raises `OSError` for the rest."""

import errno
import os
import random
import threading
import time
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any, TypeVar

from ...parallel_state.errors import Refusal

PATIENCE_S = 300  # A request is repeated for this long, which is half of the default `run.timeout_s`.
FIRST_PATIENCE_S = 10  # A server that has never answered is more likely misnamed than busy.
CONNECTIONS = 16
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.05, 10
_BUSY_CODES = {"RequestTimeout", "ConditionalRequestConflict", "BadDigest", "IncompleteBody", "InternalError"}
_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}
_NO_CREDENTIALS = (
    "no usable credentials for S3 were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or "
    "give the machine a role"
)

T = TypeVar("T")
_connecting, _has_answered = threading.Lock(), threading.Event()


def request(address: object, send: Callable[[Any], T]) -> T:
    """Returns `send(client)`. The SDK's own retries are off, since they miss a connection that drops within a body."""
    botocore = _botocore(address).exceptions
    began = time.monotonic()
    for attempt in count():
        try:
            with _connecting:
                client = _client(os.getpid())
            result = send(client)
            _has_answered.set()
            return result
        except botocore.ClientError as error:
            _has_answered.set()
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code = str(error.response.get("Error", {}).get("Code", status))[:60]
            if not (status in (408, 429) or (status >= 500 and status != 501) or code in _BUSY_CODES):
                raise _final_error(address, status, code) from None
            cause = f"the server answered {code}"
        except (botocore.NoCredentialsError, botocore.PartialCredentialsError, botocore.ProfileNotFound):
            raise OSError(errno.EACCES, _NO_CREDENTIALS, str(address)) from None
        except (botocore.ConnectionError, botocore.HTTPClientError, botocore.IncompleteReadError) as error:
            cause = f"the connection to the server failed with {type(error).__name__}; check AWS_ENDPOINT_URL"
        except (botocore.BotoCoreError, ValueError) as error:  # Its text may quote a file of credentials.
            cause = f"boto3 raised {type(error).__name__}; check the AWS_ variables and the files in ~/.aws"
            raise OSError(errno.EIO, cause, str(address)) from None
        has_answered = _has_answered.is_set()
        passed_s = time.monotonic() - (began if has_answered else min(began, _first_failure(os.getpid())))
        if passed_s > (PATIENCE_S if has_answered else FIRST_PATIENCE_S):
            raise OSError(errno.ETIMEDOUT, f"after {passed_s:.0f} s of tries, {cause}", str(address))
        # The waits are random, or all ranks would come back at once. A run's seed must not decide them.
        time.sleep(random.SystemRandom().uniform(0, min(_FIRST_WAIT_S * 2 ** min(attempt, 20), _LONGEST_WAIT_S)))
    raise AssertionError


def _final_error(address: object, status: int, code: str) -> OSError:
    """Only the code is shown, since some servers quote the access key in their message."""
    if code == "NoSuchBucket":
        return OSError(errno.ENXIO, "there is no such bucket", str(address))
    if (number := _ERRNOS.get(status, errno.EIO)) in (errno.ENOENT, errno.EEXIST):
        return OSError(number, os.strerror(number), str(address))
    advice = "; check the credentials and the bucket's policy" * (number == errno.EACCES)
    return OSError(number, f"the server answered {code}{advice}", str(address))


@cache
def _first_failure(pid: int) -> float:
    """A start looks at a bucket several times before it needs it, and should wait for a wrong server only once."""
    return time.monotonic()


def _botocore(address: object) -> Any:
    try:
        import botocore.exceptions
    except ImportError:
        raise Refusal(f'{address} needs boto3. In the checkout, run: pip install -e ".[s3]"') from None
    return botocore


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
