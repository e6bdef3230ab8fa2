"""ModelSource: the files of one model, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minivllm.protocol.errors import ConfigError


@dataclass(frozen=True)
class ModelSource:
    name: str  # a folder, or a repository on the hub
    revision: str | None = None
    download_dir: str | None = None

    @classmethod
    def named(cls, name: str, revision: str | None, download_dir: str | None) -> ModelSource:
        """The folder of this name if it exists, and otherwise the hub repository."""
        path = Path(name).expanduser()
        return cls(str(path.resolve()) if path.is_dir() else name, revision, download_dir)

    @classmethod
    def locate(cls, name: str, revision: str | None, download_dir: str | None) -> ModelSource:
        """Find the model. A hub model is pinned to one commit, so its files belong together."""
        path = Path(name).expanduser()
        if path.is_file():
            raise ConfigError(
                f"The model {name} is a file. Give the folder that holds config.json and the "
                ".safetensors files. GGUF is not supported."
            )
        if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ConfigError(
                f"There is no folder {name}. Give a folder with a checkpoint, or a Hugging Face "
                "name such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        source = cls.named(name, revision, download_dir)
        config = source.fetch("config.json")
        if config is None and source.fetch("adapter_config.json"):
            base = (source.read_json("adapter_config.json") or {}).get("base_model_name_or_path")
            raise ConfigError(
                f"{name} is an adapter, and not a whole model. Serve its base model, "
                f"{base or 'the one that it was trained on'}, with --lora-modules NAME={name}."
            )
        if config is None:
            remedy = "Give a model in Hugging Face format."
            if not source.is_local:
                remedy += " Check the name and the revision, and that HF_HUB_OFFLINE is not set."
            raise ConfigError(f"{name} has no config.json. {remedy}")
        return source.pinned_to(config)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def pinned_to(self, file: Path) -> ModelSource:
        """This source at the commit of a top-level file that `fetch` returned."""
        # The hub's cache names a snapshot's folder after its commit.
        return self if self.is_local else replace(self, revision=file.parent.name)

    def fetch(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be, or None if the model has no such file.

        A missing file selects a default, so None needs proof: the hub says so, the cache has
        recorded it, or the user chose offline mode. Any other failure raises ConfigError.
        """
        if self.is_local:
            path = Path(self.name, filename)
            if path.is_symlink() and not path.exists():
                raise ConfigError(f"{path} is a broken link. Fetch the model again.")
            return path if path.is_file() else None
        try:
            return self._download(filename)
        except Exception as error:  # the hub's client and HTTP library raise many types
            reason = str(error.__cause__ or error).strip()
            cause = next(iter(reason.splitlines()), type(error).__name__)
            raise ConfigError(
                f"Cannot get {filename} of the model {self.name!r}, which is not a folder here. "
                "Check the name, the revision and the network; for a gated or private model, "
                "set HF_TOKEN. If the cache holds the whole model, set HF_HUB_OFFLINE=1. "
                f"Hugging Face said: {cause}"
            ) from error

    def fetch_all(self, filenames: Iterable[str]) -> dict[str, Path]:
        """By name, each of these files that the model has."""
        return {name: path for name in filenames if (path := self.fetch(name))}

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        where: dict[str, Any] = {"revision": self.revision, "cache_dir": self.download_dir}
        if re.fullmatch("[0-9a-f]{40}", self.revision or ""):  # a commit's files never change
            if (cached := hub.try_to_load_from_cache(self.name, filename, **where)) is not None:
                return Path(cached) if isinstance(cached, str) else None
            # `hf download` caches the repository's file list, which proves that a file is absent.
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                if all(f.path != filename for f in hub.get_cached_repo_tree(self.name, **where)):
                    return None
        try:
            return Path(hub.hf_hub_download(self.name, filename, **where))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if hub.is_offline_mode():
                return None
            # A 404 without the hub's error code comes from a mirror, or from a proxy whose
            # upstream is gone. Only the mirror can list the model's files.
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                files = hub.model_info(self.name, revision=self.revision).siblings
                if files and all(file.rfilename != filename for file in files):
                    return None
            raise

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.fetch(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, OSError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Fix it or fetch it again.") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{path} must hold a JSON object. Fix it or fetch it again.")
        return content
