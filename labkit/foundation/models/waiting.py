"""How long the Hugging Face Hub is waited for. A dead network fails at once; a slow Hub is given minutes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import http_backoff

from labkit.foundation.notices import notice

PROMPTLY = 10.0  # seconds to connect, and for an answer that needs no remark
PATIENCE = 120.0  # for a slow Hub's answer
SILENCE = 30.0  # in a download without Xet. The client then resumes it, and gives up after five tries
BUSY = (429, 500, 502, 503, 504)  # 429 is what a class gets when it all downloads from one address

T = TypeVar("T")


def is_slow(error: BaseException | None) -> bool:
    """Connected, but not answered in time. By name, since the HTTP library differs between versions of the client."""
    return type(error).__name__ == "ReadTimeout"


def waited_for(request: Callable[[float], T]) -> T:
    """The answer to `request(seconds)`."""
    seconds = max(PATIENCE, constants.HF_HUB_ETAG_TIMEOUT)
    try:
        return request(PROMPTLY)
    except HfHubHTTPError as error:
        if error.response.status_code not in BUSY:
            raise
        sent: Any = error.response.request
        with notice("The Hugging Face Hub is busy. Waiting for it..."):  # for as long as it asks, up to five times
            http_backoff(sent.method, str(sent.url), headers=sent.headers, timeout=seconds, retry_on_status_codes=BUSY)
            return request(seconds)
    except Exception as error:
        if not is_slow(error):
            raise
    with notice("The Hugging Face Hub is slow. Waiting for it..."):
        return request(seconds)


@contextmanager
def patiently() -> Iterator[None]:
    """The client's own limits are 10 s, after which it reports that there is no connection."""
    with (
        raised_to(constants, "HF_HUB_ETAG_TIMEOUT", PATIENCE),
        raised_to(constants, "HF_HUB_DOWNLOAD_TIMEOUT", SILENCE),
    ):
        yield


@contextmanager
def raised_to(settings: Any, name: str, least: float) -> Iterator[None]:
    """A library's setting, for a while. A higher value of the user's own stays."""
    before = getattr(settings, name)
    setattr(settings, name, max(before, least))
    try:
        yield
    finally:
        setattr(settings, name, before)
