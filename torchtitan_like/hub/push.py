"""Uploading an export to the Hugging Face hub, as one commit."""

import re
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.store import Location

_WEIGHT_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_(config\.json|model\.safetensors)"
)

_TOKENIZER_FILES = re.compile(
    r"(additional_chat_templates/.*|chat_template)\.jinja|(chat_template|special_tokens_map|added_tokens)\.json"
)


class Repository:
    """A repository on the hub. It is opened or created before the export is written, so a refusal costs nothing."""

    def __init__(self, name: str, public: bool) -> None:
        self._api, self._present = HfApi(), set[str]()
        try:
            self.name = self._api.create_repo(name, private=not public).repo_id
        except Exception as error:  # The hub's errors and those of its HTTP client share no other base.
            # It may exist: 409 says so, and a token that can write to a repository need not be able to create one.
            if not (isinstance(error, HfHubHTTPError) and error.response.status_code in (403, 409)):
                raise _refusal(name, error) from None
            self._open(name, public, error)

    def _open(self, name: str, public: bool, not_created: Exception) -> None:
        try:
            self.name = name if "/" in name else f"{self._api.whoami()['name']}/{name}"
            info = self._api.model_info(self.name)
        except Exception:
            raise _refusal(name, not_created) from None
        if public == bool(info.private):
            state, fix = ("private", "leave --public out") if public else ("public", "add --public")
            raise ConfigError(f"--push: {self.name} exists and is {state}; {fix}, or change that on the hub")
        self._present = {file.rfilename for file in info.siblings or ()}

    def upload(self, folder: Location, message: str) -> str:
        """Upload, and return the commit's URL.

        Earlier weights and tokenizer files go, since a loader would prefer them.
        """
        names = folder.names()
        kinds = [_WEIGHT_FILES] if any(map(_WEIGHT_FILES.fullmatch, names)) else []  # A GGUF file goes beside them.
        kinds += [_TOKENIZER_FILES] if "tokenizer.json" in names else []
        stale = sorted(name for name in self._present - set(names) if any(kind.fullmatch(name) for kind in kinds))
        with tempfile.TemporaryDirectory() as copies:
            if not folder.is_local:
                for name in names:
                    (folder / name).copy(Location.at(copies) / name)
            added = [CommitOperationAdd(name, Path(folder.path if folder.is_local else copies, name)) for name in names]
            try:
                operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *added]
                return self._api.create_commit(self.name, operations, commit_message=message).commit_url
            except Exception as error:
                raise RunError(
                    f"the upload to {self.name} failed ({_reason(error)}). The export in {folder} is complete; "
                    "`hf upload REPO FOLDER` sends it again"
                ) from None


def _refusal(name: str, error: Exception) -> ConfigError:
    fix = "give USER/NAME, and log in with `hf auth login` or HF_TOKEN"
    return ConfigError(f"--push: cannot create or open {name} ({_reason(error)}); {fix}")


def _reason(error: Exception) -> str:
    return getattr(error, "server_message", None) or str(error).strip().split("\n")[0]
