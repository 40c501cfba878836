"""Fetch weights in a new interpreter, so that loading them needs no network.

Models are loaded in forked workers, and on macOS a proxy look-up after a fork can crash the
process.
"""

import multiprocessing
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from lowerbench.errors import root_cause

# The hubs' clients retry for minutes, so a short request goes first.
PATIENCE_SECONDS = 5
# In order of preference: a repository often has the same weights in several formats.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


class DownloadError(Exception):
    """The message is the reason, in one line."""


def checkpoint(url: str | None, folder: Path) -> None:
    """Put the file where `torch.hub` looks for it."""
    if not url:
        raise DownloadError("none are published")
    if not (path := folder / url.rpartition("/")[2]).is_file():
        _download(partial(_reach, url), partial(_fetch_url, url, path))


def hub_file(repository: str, name: str) -> Path:
    fetch = partial(hub.hf_hub_download, repository, name, cache_dir=hub.constants.HF_HUB_CACHE)
    return cached(repository, name) or _download(_reaching(repository, name), fetch)


def hub_model(repository: str, patience: float = PATIENCE_SECONDS) -> Path:
    """A folder with the configuration and the weights of a transformers model, and no code."""
    config = cached(repository, "config.json")
    if config and any(cached(repository, pattern.replace("*", "")) for pattern in _WEIGHTS):
        return config.parent
    try:
        fetch = partial(_fetch_model, repository, hub.constants.HF_HUB_CACHE)
        return _download(_reaching(repository, "config.json"), fetch, patience)
    except DownloadError:
        # With an index, the weights are in shards, and only the hub knows whether all are here.
        if config and any(config.parent.glob("*.index.json")):
            return config.parent
        raise


def cached(repository: str, name: str) -> Path | None:
    found = hub.try_to_load_from_cache(repository, name, hub.constants.HF_HUB_CACHE)
    return Path(found) if isinstance(found, str) else None


def _download(reach: Any, fetch: Any, patience: float = PATIENCE_SECONDS) -> Path:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_attempt, [str])  # Its imports are no part of the wait.
        try:
            # A socket's timeout would cover neither the name lookup nor a client's retries.
            pool.apply_async(_attempt, [reach]).get(patience)
        except multiprocessing.TimeoutError:
            raise DownloadError(f"no answer in {patience:g} s") from None
        return Path(pool.apply(_attempt, [fetch]))


def _attempt(step: Callable[[], object]) -> str:
    try:
        return str(step())
    except Exception as error:
        raise DownloadError(root_cause(error)) from None


def _reach(url: str) -> None:
    request = urllib.request.Request(url, method="HEAD", headers={"User-Agent": "lowerbench"})
    urllib.request.urlopen(request).close()


def _reaching(repository: str, name: str) -> Callable[[], object]:
    return partial(hub.get_hf_file_metadata, hub.hf_hub_url(repository, name))


def _fetch_url(url: str, path: Path) -> Path:
    import torch.hub

    path.parent.mkdir(parents=True, exist_ok=True)
    digest = torch.hub.HASH_REGEX.search(path.name)
    torch.hub.download_url_to_file(url, str(path), digest and digest[1], progress=False)
    return path


def _fetch_model(repository: str, cache: str) -> str:
    for weights in _WEIGHTS:
        patterns = ["*config.json", weights]
        folder = hub.snapshot_download(repository, allow_patterns=patterns, cache_dir=cache)
        if any(Path(folder).glob(weights)):
            return str(folder)
    raise LookupError("it has no weights for PyTorch")
