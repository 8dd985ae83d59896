"""A Hugging Face repository, pinned to one commit.

Files come through ``http_get`` because ``hf_hub_download`` starts an interrupted file again from
its first byte, and model shards are gigabytes long.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal

import httpx2
from huggingface_hub import HfApi, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import get_hf_file_metadata, http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from kfp_finetune.core.locations import HubLocation
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.storage.transfer.remote import Remote, with_retries

BRIEF_SECONDS = 5.0
_TOKEN_ADVICE = (
    "set HF_TOKEN to a token that can read it (on a cluster: the key HF_TOKEN of the Secret "
    "that hf_secret names)"
)


class HubRepository(Remote):
    """The files of a model or dataset repository at the commit that a revision means now."""

    def __init__(
        self, location: HubLocation, kind: Literal["model", "dataset"], *, patient: bool = True
    ) -> None:
        """Without ``patient``, the Hub is asked once and briefly: the caller can do without it."""
        self._location, self._kind = location, kind
        info = with_retries(self._look_up) if patient else self._look_up(BRIEF_SECONDS)
        self.commit: str = info.sha
        self.names = sorted(sibling.rfilename for sibling in info.siblings or [])
        self.card: dict[str, Any] = info.card_data.to_dict() if info.card_data else {}

    def key(self, names: list[str]) -> dict[str, Any]:
        return {"uri": f"hf://{self._location.repo}", "revision": self.commit, "files": names}

    def append(self, name: str, file: BinaryIO) -> str | None:
        repo = self._location.repo
        cached = try_to_load_from_cache(repo, name, revision=self.commit, repo_type=self._kind)
        url = hf_hub_url(repo, name, revision=self.commit, repo_type=self._kind)
        with self._explained():
            metadata = get_hf_file_metadata(url)
            if metadata.size is None or file.tell() > metadata.size:
                file.seek(file.truncate(0))
            if isinstance(cached, str):
                with open(cached, "rb") as source:
                    source.seek(file.tell())
                    shutil.copyfileobj(source, file)
            else:
                http_get(
                    url,
                    file,
                    resume_size=file.tell(),
                    headers=build_hf_headers(),
                    expected_size=metadata.size,
                )
        # The Hub's ETag for a large file is its SHA-256.
        return metadata.etag if re.fullmatch("[0-9a-f]{64}", metadata.etag or "") else None

    def _look_up(self, seconds: float = 60) -> Any:
        with self._explained():
            return HfApi().repo_info(
                self._location.repo,
                revision=self._location.revision,
                repo_type=self._kind,
                timeout=seconds,
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the client's errors into ours. Theirs can quote signed URLs, so none is chained."""
        repo = self._location.repo
        subject = f"The {self._kind} hf://{repo}"
        try:
            yield
        except errors.GatedRepoError:
            page = f"https://huggingface.co/{'datasets/' * (self._kind == 'dataset')}{repo}"
            raise SourceError(
                f"{subject} is gated. Accept its terms at {page}, then {_TOKEN_ADVICE}."
            ) from None
        except errors.RevisionNotFoundError:
            raise SourceError(
                f"{subject} has no revision {self._location.revision}. Name a branch, tag or "
                "commit that it has, or leave out the @ part for main."
            ) from None
        except UnicodeEncodeError:
            raise SourceError(
                "HF_TOKEN has a character that no token has. Copy it again."
            ) from None
        except errors.HFValidationError as error:
            raise SourceError(f"{subject} cannot exist: {error}") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403, 404):
                raise SourceError(
                    f"{subject} was not found, or is closed to you (HTTP {status}). Check the "
                    f"spelling; if it is private or gated, {_TOKEN_ADVICE}."
                ) from None
            raise TransferError(
                f"The Hub answered HTTP {status} for hf://{repo}. Run again later; "
                "the download continues where it stopped."
            ) from None
        except (httpx2.HTTPError, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # Our own disk, not the network.
            raise TransferError(
                f"Cannot reach the Hub for hf://{repo} ({type(error).__name__}). Check the "
                "network, HF_ENDPOINT and HF_HUB_OFFLINE; the download continues where it stopped."
            ) from None
