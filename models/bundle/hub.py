"""Fetch a model's files from the Hugging Face Hub, or from its cache when it cannot be reached."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from models.errors import ModelError, summarize_error

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.\-]*/\w[\w.\-]*")


def is_hub_id(source: object) -> bool:
    """Match `owner/name`, unless `owner` exists locally: a mistyped path is never sent out."""
    return (
        isinstance(source, str)
        and bool(HUB_ID.fullmatch(source))
        and not Path(source).parent.exists()
    )


def download_snapshot(
    hub_id: str, files: list[str], revision: str | None = None, alternatives: Sequence[str] = ()
) -> Path:
    """Download those `files` that exist on Hugging Face, and return the snapshot directory.

    Other libraries cache only the files that they need. So if the download fails, a cached
    snapshot is returned if it has any of `files` or `alternatives`.
    """
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        if snapshot := find_cached_snapshot(hub_id, [*files, *alternatives], revision):
            log.info("Using the cached %s, since Hugging Face did not give it.", hub_id)
            return snapshot
        raise ModelError(_describe_download_error(hub_id, revision, error)) from error


def find_cached_snapshot(hub_id: str, files: Sequence[str], revision: str | None) -> Path | None:
    """Return the cached snapshot of `revision` if it has any of `files`, without a request."""
    from huggingface_hub import try_to_load_from_cache

    repository = _get_cache_directory() / _get_repository_name(hub_id)
    # A download of a commit records no branch.
    if revision is None and not (repository / "refs" / "main").exists():
        commits = [snapshot.name for snapshot in repository.glob("snapshots/*")]
        revision = commits[0] if len(commits) == 1 else None
    for file in files:
        if isinstance(path := try_to_load_from_cache(hub_id, file, revision=revision), str):
            return Path(path).parents[file.count("/")]
    return None


def select_cached_id(hub_ids: Sequence[str]) -> str:
    """Return whichever of one model's ids is cached, as the cache spells it, or else the first.

    The Hub ignores case and redirects former names, but its cache does neither.
    """
    snapshots = sorted(_get_cache_directory().glob("models--*/snapshots"))
    names = [snapshot.parent.name for snapshot in snapshots]
    for expected in map(_get_repository_name, hub_ids):
        if matches := [name for name in names if name.casefold() == expected.casefold()]:
            return parse_repository_name(expected if expected in matches else matches[0])
    return hub_ids[0]


def parse_repository_name(directory_name: str) -> str:
    """Return the Hub ID of a directory in the cache, such as `models--owner--name`."""
    return directory_name.removeprefix("models--").replace("--", "/")


def _get_repository_name(hub_id: str) -> str:
    return "models--" + hub_id.replace("/", "--")


def _get_cache_directory() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _describe_download_error(hub_id: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{hub_id} is gated: ask for access at https://huggingface.co/{hub_id}, and then log "
            "in with `hf auth login`, or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{hub_id} is no local path, and Hugging Face has no such model; check the name, or if "
            "it is private, log in with `hf auth login`"
        )
    pinned = f" --revision {revision}" if revision else ""
    return (
        f"{hub_id} is no local path and is not in the cache, and Hugging Face did not give it "
        f"({summarize_error(error.__cause__ or error)}); on a machine that has access, run "
        f"`hf download {hub_id}{pinned}`, and share or copy its cache (HF_HOME)"
    )
