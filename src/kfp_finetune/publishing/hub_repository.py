"""Copying a version to a Hub repository, in place of our last upload and of nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx2
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.publishing.card import CARD_FILE
from kfp_finetune.publishing.destination import Copy, Destination
from kfp_finetune.publishing.shared_files import shared_files
from kfp_finetune.storage.export_files import is_export_file
from kfp_finetune.storage.transfer.hub import raise_if_rate_limited
from kfp_finetune.storage.transfer.retries import within_rate_limit
from kfp_finetune.storage.versions import Version

_MADE_BY_THE_HUB = ".gitattributes"
_SECONDS = 60


class HubDestination(Destination):
    """A repository, in which each version is a commit with the tag ``v<N>``."""

    @property
    def _repo(self) -> str:
        return str(self.location).removeprefix("hf://")

    def uri_of(self, version: Version) -> str:
        return f"{self.location}:v{version.number}"

    def check(self) -> None:
        with self._translated_errors(), suppress(RepositoryNotFoundError):
            self._inspect()

    def write(self, version: Version) -> None:
        # It can start over from any point: the Hub makes no commit of files that it has already.
        within_rate_limit(lambda: self._upload(version))

    def _upload(self, version: Version) -> None:
        api, repo, tag = HfApi(), self._repo, f"v{version.number}"
        files = shared_files(self.history, version, is_at_top=True)
        self.history.store.ensure_local(self.history.folder(version.number))
        with self._translated_errors():
            api.create_repo(repo, private=not self.settings.publish_public, exist_ok=True)
            parent, present = self._inspect()
            files[Copy.file_name] = self._record(files).as_bytes()
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(path) for path in sorted(present - files.keys())),
                *(CommitOperationAdd(path, content) for path, content in files.items()),
            ]
            # With a parent, the Hub refuses the commit if someone has pushed since the inspection.
            message = f"{self.history.name} {tag}"
            commit = api.create_commit(
                repo, operations, commit_message=message, parent_commit=parent
            )
            try:
                api.create_tag(repo, tag=tag, revision=commit.oid)
            except HfHubHTTPError as error:
                if error.response.status_code != 409:
                    raise
                api.delete_tag(repo, tag=tag)  # It may name the model of an earlier owner.
                api.create_tag(repo, tag=tag, revision=commit.oid)

    def _inspect(self) -> tuple[str | None, set[str]]:
        """Return the last commit and its files, if we may replace them all."""
        info = HfApi().model_info(self._repo, timeout=_SECONDS)
        present = {sibling.rfilename for sibling in info.siblings or []} - {_MADE_BY_THE_HUB}

        def read(path: str) -> bytes | None:
            if path not in present:
                return None
            url = hf_hub_url(self._repo, path, revision=info.sha)
            response = get_session().get(
                url, headers=build_hf_headers(), follow_redirects=True, timeout=_SECONDS
            )
            hf_raise_for_status(response)
            return response.content

        if (content := read(Copy.file_name)) is not None:
            found: Copy | None = Copy.parse(content, f"{self.location}/{Copy.file_name}")
        else:
            config = read("config.json")
            exported = (p for p in present if is_export_file(p.removeprefix("adapter/"), config))
            found = self._record_from_card(read(CARD_FILE), [CARD_FILE, *exported])
        self._refuse_files(present - {Copy.file_name, *(found.files if found else ())})
        self._require_ours(found)
        if not info.private and not self.settings.publish_public:
            raise SourceError(
                f"{self.location} is public. Make it private, or set publish_public=true."
            )
        return info.sha, present

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except HfHubHTTPError as error:
            if (status := error.response.status_code) in (401, 403, 404):
                raise SourceError(
                    f"The Hub refuses to write {self.location} (HTTP {status}). Set HF_TOKEN to a "
                    "token that may write to it."
                ) from None
            raise_if_rate_limited(error.response, str(self.location))
            raise TransferError(f"The Hub answered HTTP {status} for {self.location}.") from None
        except httpx2.HTTPError as error:
            raise TransferError(f"Cannot reach the Hub ({type(error).__name__}).") from None
