"""Fetch weights in a new interpreter, so that loading them needs no network.

Models are loaded in forked workers, and on macOS a proxy look-up after a fork can crash the
process. Run as a script, this file is that interpreter's side.
"""

import json
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable
from pathlib import Path

import huggingface_hub

from lowerbench.errors import root_cause

# The hubs' clients retry for minutes, so a short request goes first.
PATIENCE_SECONDS = 5
_CONFIGS = ["*config.json"]
# In order of preference: a repository often has the same weights in several formats.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


class DownloadError(Exception):
    """The message is the reason, in one line."""


def checkpoint(url: str | None, folder: Path) -> None:
    """Put the file where `torch.hub` looks for it."""
    if not url:
        raise DownloadError("none are published")
    if not (path := folder / url.rpartition("/")[2]).is_file():
        _spawn(_fetch_url, url, str(path))


def hub_file(repository: str, name: str) -> Path:
    cache = huggingface_hub.constants.HF_HUB_CACHE
    cached = huggingface_hub.try_to_load_from_cache(repository, name, cache)
    return Path(cached if isinstance(cached, str) else _spawn(_fetch_file, repository, name, cache))


def hub_model(repository: str, patience: float = PATIENCE_SECONDS) -> Path:
    """A folder with the configuration and the weights of a transformers model, and no code."""
    folder = cached_hub_model(repository)
    # With an index, the weights are in shards, and only the hub knows whether all are here.
    if folder and any((folder / pattern.replace("*", "")).is_file() for pattern in _WEIGHTS):
        return folder
    cache = huggingface_hub.constants.HF_HUB_CACHE
    try:
        return Path(_spawn(_fetch_model, repository, cache, patience))
    except DownloadError:
        if folder and any(folder.glob("*.index.json")):
            return folder
        raise


def cached_hub_model(repository: str) -> Path | None:
    cache = huggingface_hub.constants.HF_HUB_CACHE
    config = huggingface_hub.try_to_load_from_cache(repository, "config.json", cache)
    return Path(config).parent if isinstance(config, str) else None


def _spawn(function: Callable[..., str], *arguments: str | float) -> str:
    command = [sys.executable, "-P", "-m", __name__, function.__name__, json.dumps(arguments)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    lines = child.stdout.splitlines()
    answer = json.loads(lines[-1]) if lines else f"the download ended with {child.returncode}"
    if child.returncode:
        raise DownloadError(answer)
    return str(answer)


def _fetch_url(url: str, path: str) -> str:
    request = urllib.request.Request(url, method="HEAD", headers={"User-Agent": "lowerbench"})
    _within(PATIENCE_SECONDS, lambda: urllib.request.urlopen(request).close())
    import torch.hub

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    digest = torch.hub.HASH_REGEX.search(Path(path).name)
    torch.hub.download_url_to_file(url, path, digest and digest[1], progress=False)
    return path


def _fetch_file(repository: str, name: str, cache: str) -> str:
    _reach(repository, name, PATIENCE_SECONDS)
    return str(huggingface_hub.hf_hub_download(repository, name, cache_dir=cache))


def _fetch_model(repository: str, cache: str, patience: float) -> str:
    _reach(repository, "config.json", patience)
    for weights in _WEIGHTS:
        patterns = [*_CONFIGS, weights]
        folder = huggingface_hub.snapshot_download(
            repository, allow_patterns=patterns, cache_dir=cache
        )
        if any(Path(folder).glob(weights)):
            return str(folder)
    raise LookupError("it has no weights for PyTorch")


def _reach(repository: str, name: str, patience: float) -> None:
    url = huggingface_hub.hf_hub_url(repository, name)
    ask = huggingface_hub.get_hf_file_metadata
    _within(patience, lambda: ask(url, timeout=patience))


def _within(seconds: float, function: Callable[[], object]) -> None:
    """A socket's timeout covers neither the name lookup nor a client's retries."""
    outcome: list[Exception | None] = []

    def call() -> None:
        try:
            function()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    error = outcome[0] if outcome else TimeoutError(f"no answer in {seconds:g} s")
    if error is not None:
        raise error


if __name__ == "__main__":
    try:
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
    except Exception as failure:
        print(json.dumps(root_cause(failure)))
        sys.exit(1)
