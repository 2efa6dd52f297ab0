"""Uploads a directory to the Hub in one commit, and retries transient errors."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    Discussion,
    HfApi,
    ModelInfo,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from pixelvl.hub.artifact import MANAGED_FILE_PATTERNS, Artifact, list_files
from pixelvl_core.errors import InputError

Result = TypeVar("Result")
FileReader = Callable[[str], bytes]  # returns a repository file's content, or b"" if it does not exist
CardWriter = Callable[[str, FileReader], None]  # takes the full repository id

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)  # unless the response specifies a delay
_MAX_DELAY_SECONDS = 600
_TRANSIENT_STATUS_CODES = (408, 412, 429, 500, 502, 503, 504)  # 412: a concurrent commit changed the parent


@dataclass(frozen=True)
class Destination:
    """The target repository, and the options of the commit."""

    repo_id: str
    public: bool = False
    revision: str | None = None
    tag: str | None = None
    token: str | None = None
    create_pr: bool = False
    commit_message: str = "Upload with PixelVL"
    commit_description: str | None = None

    def require_token(self) -> None:
        if not (self.token or get_token()):
            raise InputError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")


def upload_directory(
    artifact: Artifact, directory: Path, destination: Destination, write_card: CardWriter
) -> tuple[str, CommitInfo]:
    """Upload `directory` after `write_card` has updated its card. Return the full repository id and the commit."""
    api = HfApi(token=destination.token)
    retry = partial(_call_with_retries, destination.repo_id)
    base = artifact.location.base
    if base and destination.public and retry(partial(api.model_info, base)).private:
        raise InputError(f"The adapter's base {base!r} is private, so others could not load it. Make it public first.")
    create_repo = partial(api.create_repo, destination.repo_id, private=not destination.public, exist_ok=True)
    repo_id = retry(create_repo).repo_id
    retry(partial(_check_repository, api, repo_id, artifact, destination))
    branch = destination.revision
    if branch and branch != "main" and not branch.startswith("refs/"):
        retry(partial(api.create_branch, repo_id, branch=branch, exist_ok=True))
    create_commit = partial(_commit_directory, api, repo_id, directory, destination, write_card)
    if destination.create_pr:
        commit = _open_one_pull_request(api, repo_id, destination, create_commit)
    else:
        commit = retry(create_commit)
    if destination.tag:
        retry(partial(api.create_tag, repo_id, tag=destination.tag, revision=commit.oid, exist_ok=True))
    return repo_id, commit


def _check_repository(api: HfApi, repo_id: str, artifact: Artifact, destination: Destination) -> None:
    """Refuse a repository with another visibility, another model type, or the requested tag."""
    info = api.model_info(repo_id)
    if info.private is False and not destination.public:
        raise InputError(f"{repo_id!r} exists and is public. Add --public (public=True), or pass another repo_id.")
    if info.private and destination.public:
        raise InputError(
            f"{repo_id!r} exists and is private. Making it public exposes its history, so do that in its settings."
        )
    # A push replaces the weights, so a mistyped repo_id could overwrite an adapter's base.
    read_file = partial(_read_remote_file, api, repo_id, info)
    if read_file("adapter_config.json"):
        remote_type = "adapter"
    else:
        remote_type = json.loads(read_file("config.json") or "{}").get("model_type")
    local_type = "adapter" if artifact.kind == "adapter" else artifact.location.config.model_type
    if remote_type not in (None, local_type):
        raise InputError(
            f"Repository {repo_id!r} contains model type {remote_type!r}, but the upload is {local_type!r}. "
            "Pass a different repo_id."
        )
    if destination.tag and destination.tag in {tag.name for tag in api.list_repo_refs(repo_id).tags}:
        raise InputError(f"{repo_id!r} has the tag {destination.tag!r} already. Pass a different tag.")


def _list_remote_files(info: ModelInfo) -> set[str]:
    return {sibling.rfilename for sibling in info.siblings or []}


def _read_remote_file(api: HfApi, repo_id: str, info: ModelInfo, name: str) -> bytes:
    """Return the content of the file `name` at the commit `info.sha`, or b"" if it does not exist."""
    if name not in _list_remote_files(info):
        return b""
    with tempfile.TemporaryDirectory() as cache_directory:
        file = api.hf_hub_download(repo_id, name, revision=info.sha, cache_dir=cache_directory)
        return Path(str(file)).read_bytes()


def _commit_directory(
    api: HfApi, repo_id: str, directory: Path, destination: Destination, write_card: CardWriter
) -> CommitInfo:
    """Commit the difference from the branch's current state. Without `create_pr`, that makes a retry idempotent."""
    info = api.model_info(repo_id, revision=destination.revision)
    write_card(repo_id, partial(_read_remote_file, api, repo_id, info))
    local_files = list_files(directory)
    additions = [CommitOperationAdd(name, file) for name, file in local_files.items()]
    remote_only_names = _list_remote_files(info) - local_files.keys()
    deletions = [CommitOperationDelete(name) for name in remote_only_names if _is_managed_file(name)]
    return api.create_commit(
        repo_id,
        [*additions, *deletions],
        commit_message=destination.commit_message,
        commit_description=destination.commit_description,
        revision=destination.revision,
        create_pr=destination.create_pr,
        parent_commit=info.sha,
    )


def _is_managed_file(name: str) -> bool:
    """Match `name` against `MANAGED_FILE_PATTERNS`, where `*` does not match a slash."""
    return any(name.count("/") == pattern.count("/") and fnmatch(name, pattern) for pattern in MANAGED_FILE_PATTERNS)


def _open_one_pull_request(
    api: HfApi, repo_id: str, destination: Destination, create_commit: Callable[[], CommitInfo]
) -> CommitInfo:
    """Retry `create_commit` only while it has opened no pull request: a failed request may have lost just its reply."""
    author = _call_with_retries(destination.repo_id, api.whoami)["name"]

    def list_matching_pull_requests() -> list[Discussion]:
        pull_requests = api.get_repo_discussions(repo_id, author=author, discussion_type="pull_request")
        title = destination.commit_message.strip()
        return [pull_request for pull_request in pull_requests if pull_request.title.strip() == title]

    earlier_pull_requests = _call_with_retries(destination.repo_id, list_matching_pull_requests)
    earlier_numbers = {pull_request.num for pull_request in earlier_pull_requests}

    def find_or_open_pull_request() -> CommitInfo:
        for pull_request in list_matching_pull_requests():
            if pull_request.num not in earlier_numbers:
                commit_hash = str(api.model_info(repo_id, revision=pull_request.git_reference).sha)
                return CommitInfo(
                    commit_url=f"{api.endpoint}/{repo_id}/commit/{commit_hash}",
                    commit_message=destination.commit_message,
                    commit_description=destination.commit_description or "",
                    oid=commit_hash,
                    _endpoint=api.endpoint,
                    pr_url=pull_request.url,
                )
        return create_commit()

    return _call_with_retries(destination.repo_id, find_or_open_pull_request)


def _call_with_retries(repo_id: str, request: Callable[[], Result]) -> Result:
    """Call `request`, again after each transient error. A permanent or final error becomes an `InputError`."""
    default_delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return request()
        except InputError:
            raise
        except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
            cause = _find_http_error(error) or error
            response = cause.response if isinstance(cause, HfHubHTTPError) else None
            status_code = None if response is None else response.status_code
            delay = next(default_delays, None) if _is_transient(cause, status_code) else None
            if delay is not None and response is not None:
                delay = _read_requested_delay(response) or delay
            if delay is None or delay > _MAX_DELAY_SECONDS:
                raise InputError(_format_error(repo_id, cause, status_code)) from error
            sys.stderr.write(f"The Hub returned {status_code or 'no response'}. Retrying in {delay} s.\n")
            time.sleep(delay)


def _find_http_error(error: BaseException | None) -> BaseException | None:
    """Return the first HTTP error in the `__cause__` chain. The client wraps those of LFS uploads in `RuntimeError`."""
    while error is not None and not isinstance(error, httpx.HTTPError):
        error = error.__cause__
    return error


def _is_transient(error: BaseException, status_code: int | None) -> bool:
    return status_code in _TRANSIENT_STATUS_CODES or isinstance(error, httpx.TransportError | ConnectionError)


def _read_requested_delay(response: httpx.Response) -> int | None:
    """Return the delay in seconds that the `RateLimit` or `Retry-After` header requests, if any."""
    rate_limit = parse_ratelimit_headers(response.headers)
    if response.status_code == 429 and rate_limit and not rate_limit.remaining:
        return rate_limit.reset_in_seconds + 1
    retry_after = response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdigit() else None


def _format_error(repo_id: str, error: BaseException, status_code: int | None) -> str:
    retry_advice = "Run the same command again; large files that were uploaded are not sent twice."
    detail = " ".join(str(getattr(error, "server_message", None) or error).split())[:300]
    if status_code == 401:
        return "The Hub does not accept the token. Run `hf auth login`, or set HF_TOKEN."
    if status_code == 403:
        return f"The token may not write to {repo_id!r} ({detail}). Use one with write access, and check repo_id."
    if status_code == 429:
        return f"The Hub's rate limit is still exceeded. Wait until it resets. {retry_advice}"
    if _is_transient(error, status_code):
        return f"Cannot reach the Hub ({detail}). Check the network. {retry_advice}"
    return f"The upload to {repo_id!r} failed: {detail}"
