"""The Hugging Face Hub: fetching a model's files, and saying what went wrong."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import http_backoff

from labkit.errors import LabkitError
from labkit.foundation.notebook import notice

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


WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
EXTRAS = ("generation_config.json", "preprocessor_config.json", "processor_config.json", "chat_template.json")
BLOCKED = "A proxy or firewall refused the request for {}. Check HTTPS_PROXY, ask for access to huggingface.co"
LIMITED = "The Hugging Face Hub had too many requests to send {} (HTTP status 429). Wait, or run `hf auth login`"


def check_reachable(source: str) -> bool:
    """Whether to use the network. Asked first, since the Hub client retries a dead one for half a minute."""
    if os.path.isdir(source):
        if not (Path(source) / "config.json").is_file():
            raise LabkitError(f"The folder {source} has no config.json. Give the folder that save_pretrained wrote.")
        return False
    here = is_downloaded(source)

    def ask(seconds: float) -> Any:
        url = hub.hf_hub_url(source, "config.json")  # first, since it refuses the path of a folder that is not there
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        return hub.get_hf_file_metadata(url, timeout=seconds)

    try:
        ask(PROMPTLY) if here else waited_for(ask)  # a model that is here is not worth a wait
        return True
    except Exception as problem:
        if here:
            return False
        if isinstance(problem, HfHubHTTPError | HFValidationError) or is_slow(problem) or is_from_a_proxy(problem):
            raise explain(source, problem) from None
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(problem).__name__
        raise LabkitError(
            f"{source} is not downloaded, and the Hugging Face Hub cannot be reached ({cause}). "
            "Connect and try again, or give a folder."
        ) from None


@contextmanager
def fetching() -> Iterator[None]:
    """Around a load. Downloads show their progress; reading from disk does not, or every notebook would hold a bar."""

    def hidden(bar: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return bar(*arguments, **keywords | {"disable": True})

    before = transformers.logging.set_tqdm_hook(hidden)  # the Hub client's bars do not pass through it
    try:
        with patiently():
            yield
    finally:
        transformers.logging.set_tqdm_hook(before)


def read_config(source: str) -> Any:
    """A model's config, from a name, a folder or the file itself. One that is already here needs no network."""
    try:
        offline = os.path.isfile(source) or _cached(source, "config.json") is not None or not check_reachable(source)
        with patiently():
            settings, _ = transformers.PreTrainedConfig.get_config_dict(source, local_files_only=offline)
            if settings.get("model_type") in transformers.CONFIG_MAPPING:
                return transformers.AutoConfig.from_pretrained(
                    source, local_files_only=offline, trust_remote_code=False
                )
        # Some makers give a known architecture a type of their own.
        for architecture in settings.pop("architectures", None) or ():
            if kind := getattr(getattr(transformers, architecture, None), "config_class", None):
                return kind.from_dict(settings | {"model_type": kind.model_type})
    except LabkitError:
        raise
    except Exception as error:  # a config's own checks raise errors of many kinds
        raise explain(source, error) from error
    raise LabkitError(
        f"transformers {transformers.__version__} does not know the model type of {source}, "
        f"{settings.get('model_type')!r:.80}. Check that it is a model's config.json, or upgrade transformers."
    )


def is_downloaded(name: str) -> bool:
    """With all its weights. The calculator and the simulator fetch a config alone, and a download can break off."""
    found = filter(None, (_cached(name, file) for file in WEIGHTS))
    whole = any(all(_cached(name, shard) for shard in _shards(path)) for path in found)
    return whole and _cached(name, "config.json") is not None


def _cached(name: str, file: str) -> Path | None:
    with suppress(HFValidationError):
        if isinstance(path := hub.try_to_load_from_cache(name, file), str):
            return Path(path)
    return None


def _shards(weights: Path) -> list[str]:
    """The files that hold the weights: this one, or those that it is the index of."""
    if weights.suffix != ".json":
        return [weights.name]
    return sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))


def download(name: str) -> int:
    """Fetch what `load` needs of one of the lessons' models, and return the size of its weights in bytes.

    Files are asked for by name, as `load` does: a mirror of the Hub may not be able to list them.
    """
    offline = not check_reachable(name)
    try:
        with patiently():
            for loader in (transformers.AutoConfig, transformers.AutoTokenizer):
                loader.from_pretrained(name, local_files_only=offline, trust_remote_code=False)
            for file in EXTRAS:
                _fetch(name, file, offline)
            return fetch_weights(name, offline)
    except Exception as error:
        raise explain(name, error) from error


def fetch_weights(name: str, offline: bool) -> int:
    """Their size in bytes, or 0 if none of the usual files is there."""
    weights = next(filter(None, map(partial(_fetch, name, offline=offline), WEIGHTS)), None)
    shards = [_fetch(name, shard, offline) for shard in _shards(weights)] if weights else []
    return sum(shard.stat().st_size for shard in shards if shard)


def _fetch(name: str, file: str, offline: bool) -> Path | None:
    """None if the model has no such file."""
    # It must lie in the snapshot that transformers chose, or transformers will not find it offline.
    commit = Path(str(_cached(name, "config.json"))).parent.name
    try:
        return Path(hub.hf_hub_download(name, file, revision=commit, local_files_only=offline))
    except EntryNotFoundError as error:
        # A mirror says "no such file" with a bare 404, which the client takes for a failure.
        absent = isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404
        if isinstance(error, LocalEntryNotFoundError) and not offline and not absent:
            raise
        return None


def is_from_a_proxy(error: BaseException) -> bool:
    """Whether something on the way refused. The Hub's own refusals give their reason in a header."""
    if not isinstance(error, HfHubHTTPError):
        return type(error).__name__ == "ProxyError"
    reasons = ("X-Error-Code", "X-Error-Message")
    return error.response.status_code in (403, 407) and not any(name in error.response.headers for name in reasons)


def explain(source: str, error: BaseException) -> LabkitError:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    status = next((cause.response.status_code for cause in causes if isinstance(cause, HfHubHTTPError)), 0)
    login, again = "run `hf auth login` or set HF_TOKEN", "Try again: the files that have arrived are kept."
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return LabkitError(f"{source} is gated. Accept its terms at https://huggingface.co/{source}, then {login}.")
    if any(map(is_from_a_proxy, causes)):
        return LabkitError(f"{BLOCKED.format(source)}, or download the model elsewhere and give its folder.")
    if status == 429:
        return LabkitError(f"{LIMITED.format(source)}. {again}")
    if status == 403:
        return LabkitError(f"The Hugging Face Hub denied access to {source}. Check what your token may read.")
    if status in (401, 404) or isinstance(error, RepositoryNotFoundError | HFValidationError):
        return LabkitError(f"Found no model or folder named {source!r}. Check the name; for a private model, {login}.")
    if status >= 400:
        return LabkitError(f"The Hugging Face Hub failed with HTTP status {status} for {source}. {again}")
    if any(map(is_slow, causes)):
        return LabkitError(f"The Hugging Face Hub stopped answering while {source} was being fetched. {again}")
    if any(type(cause).__module__.startswith("http") for cause in causes):
        return LabkitError(f"The connection broke while {source} was being fetched. {again}")
    if "trust_remote_code" in str(error):
        return LabkitError(f"{source} wants to run its own code. Read it first, then pass trust_remote_code=True.")
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return LabkitError(f"Cannot load {source}: {reason}")
