"""Download the files of a model from the Hugging Face hub, all from one commit."""

import glob
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, partialmethod
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import quote, unquote

from workbench.sources.checkpoint_files import (
    INDEX_SUFFIX,
    SAFETENSORS_WEIGHTS_NAME,
    SHARD_NAME,
    TORCH_WEIGHTS_NAME,
    find_index,
    read_weight_map,
)
from workbench.sources.checkpoints import CONFIG_NAME, read_validated_config
from workbench.sources.files import READERS

# huggingface_hub is imported inside functions, because the import takes longer than opening a local file.

FILE_PREFIX = "hf://"  # the hub client's URL scheme
RETRY_DELAYS_SECONDS = (0.5, 1.0, 3.0)
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_COMPONENT = r"\w[\w.-]*"
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_HUB_NAME = re.compile(rf"({_COMPONENT}/)?{_COMPONENT}(@{_REVISION.pattern})?")
# As in the hub client, a revision's slashes are percent-encoded, except in a pull request's ref.
_FILE_URL = re.compile(
    rf"{FILE_PREFIX}(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<file>.+)"
)

Result = TypeVar("Result")


def is_hub_name(text: str) -> bool:
    """Return whether `text` has the form owner/model or owner/model@revision."""
    return bool(_HUB_NAME.fullmatch(text)) and not text.lower().endswith((*READERS, ".json", ".parquet"))


def pin_revision(location: str, revision: str) -> str:
    """Insert `revision` into a hub name or an hf:// URL, replacing the revision that it has."""
    if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
        raise ValueError(f"revision must be a branch name, a tag or a commit hash, got {revision!r}.")
    if url := _FILE_URL.fullmatch(location):
        return f"{FILE_PREFIX}{url['repository']}@{quote(revision, safe='')}/{url['file']}"
    return f"{location.partition('@')[0]}@{revision}"


def apply_revision(source: object, revision: str) -> str:
    """Combine a public function's source and its `revision=` argument into one pinned name."""
    url = _FILE_URL.fullmatch(source) if isinstance(source, str) else None
    if not isinstance(source, str) or not (url or (is_hub_name(source) and not Path(source).exists())):
        description = f"the path {source!r}" if isinstance(source, str) else f"a {type(source).__name__}"
        raise ValueError(f"revision={revision!r} requires a hub name as the source, got {description}.")
    existing_revision = unquote(url["revision"] or "") if url else source.partition("@")[2]
    if existing_revision not in ("", revision):
        raise ValueError(f"revision={revision!r} conflicts with the revision in {source!r}; pass only one.")
    return pin_revision(source, revision)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a hub repository, and the cache directory that holds its downloaded files."""

    repository: str
    directory: Path

    @property
    def revision(self) -> str:
        """The commit hash, which the hub client uses as the directory's name."""
        return self.directory.name

    @property
    def pinned_name(self) -> str:
        return f"{self.repository}@{self.revision}"

    def download_files(self, patterns: list[str]) -> Path:
        """Download the files that match glob `patterns`, if any, and return the snapshot's directory."""
        return _download_matching(self.repository, self.revision, patterns)

    def download_weights(self, allow_fp8: bool = True) -> Path:
        """Download one copy of the model's weights, and return the snapshot's directory."""
        if (self.directory / CONFIG_NAME).is_file():
            read_validated_config(
                self.directory, self.repository, allow_fp8
            )  # fail before the large download
        for patterns in self._iterate_weight_patterns():
            self.download_files(patterns)
            if any(any(self.directory.glob(pattern)) for pattern in patterns):
                return self.directory
        raise self._build_missing_error(
            f"no .safetensors weights at its top level; name a file, as {FILE_PREFIX}{self.repository}/FILE"
        )

    def download_file(self, file: str) -> Path:
        """Download `file` with its other shards or its external data, and return its path."""
        parent, path = PurePosixPath(file).parent, self.download_files(_build_file_patterns(file)) / file
        if not path.is_file():
            raise self._build_missing_error(f"no file {file}; check its name on the model's page")
        if path.name.endswith(INDEX_SUFFIX):
            self.download_files(
                [glob.escape(str(parent / shard)) for shard in set(read_weight_map(path).values())]
            )
        return path

    def _iterate_weight_patterns(self) -> Iterator[list[str]]:
        """Yield the patterns of each copy of the weights that may exist, in order of preference."""
        yield self._get_shard_patterns(SAFETENSORS_WEIGHTS_NAME)
        yield ["*.safetensors"]
        self.download_files([TORCH_WEIGHTS_NAME + INDEX_SUFFIX])
        yield self._get_shard_patterns(TORCH_WEIGHTS_NAME)

    def _get_shard_patterns(self, weights_name: str) -> list[str]:
        index = find_index(self.directory, weights_name)
        shards = sorted(set(read_weight_map(index).values())) if index else [weights_name]
        return [glob.escape(shard) for shard in shards]

    def _build_missing_error(self, description: str) -> FileNotFoundError:
        from huggingface_hub import list_repo_files

        # Without a connection the client returns a partial snapshot. This call raises that error instead.
        _call_hub(list_repo_files, self.repository, self.revision)
        return FileNotFoundError(f"{self.repository} has {description}.")


def resolve_snapshot(
    name: str, patterns: Sequence[str] = (CONFIG_NAME, f"*.safetensors{INDEX_SUFFIX}")
) -> Snapshot:
    """Resolve owner/model[@revision] to a commit, and download its config and the files in `patterns`.

    If the hub is unreachable, the commit is the one that the cache last recorded for that revision.

    Raises:
        FileNotFoundError: the repository or the revision does not exist.
        ConnectionError: the hub is unreachable and the files are not cached.
    """
    repository, _, revision = name.partition("@")
    directory = _download_matching(repository, revision or None, patterns)
    return Snapshot(repository, directory)


def download_location(location: str) -> tuple[Path, str]:
    """Download a hub name's weights or the file at an hf:// URL, and return its path and commit hash."""
    if not location.startswith(FILE_PREFIX):
        snapshot = resolve_snapshot(location)
        return snapshot.download_weights(), snapshot.revision
    if not (url := _FILE_URL.fullmatch(location)):
        raise ValueError(f"{location} does not name a file of a model; write {FILE_PREFIX}owner/model/file.")
    name = pin_revision(url["repository"], unquote(url["revision"])) if url["revision"] else url["repository"]
    snapshot = resolve_snapshot(name, _build_file_patterns(url["file"]))
    return snapshot.download_file(url["file"]), snapshot.revision


def _build_file_patterns(file: str) -> list[str]:
    # ONNX's exporters name external data after the model: model.onnx_data or model.onnx.data.
    pattern = SHARD_NAME.sub(r"\g<stem>-*-of-\g<total>\g<suffix>", glob.escape(file)) + "*"
    return [pattern, glob.escape(str(PurePosixPath(file).parent / CONFIG_NAME))]


def _download_matching(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    download_snapshot = partial(
        snapshot_download,
        allow_patterns=[CONFIG_NAME, *patterns],  # the client warns if no file matches
        # The client's * also matches directory separators.
        ignore_patterns=[] if any("/" in pattern for pattern in patterns) else ["*/*"],
        # The delay suppresses the progress bars for cached files.
        tqdm_class=type("DelayedBar", (tqdm,), {"__init__": partialmethod(tqdm.__init__, delay=1)}),
    )
    try:
        return Path(str(_call_hub(download_snapshot, repository, revision)))
    except ConnectionError:
        # The client falls back to its cache after only some kinds of connection failure.
        with suppress(FileNotFoundError):
            directory = Path(str(download_snapshot(repository, revision=revision, local_files_only=True)))
            if any(any(directory.glob(pattern)) for pattern in patterns):
                return directory
        raise


def _call_hub(request: Callable[..., Result], repository: str, revision: str | None) -> Result:
    """Call a hub client function, retrying transient failures and translating its errors."""
    from huggingface_hub import errors

    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return request(repository, revision=revision)
        except (errors.HTTPError, errors.HFValidationError, OSError) as error:  # type: ignore[attr-defined]
            # The client wraps the failed request's error when the cache cannot substitute for the hub.
            is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (error.__cause__ or error) if is_wrapper else error
            if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError):
                raise  # a local failure, such as a full disk
            if permanent_error := _translate_permanent_error(cause, repository, revision):
                raise permanent_error from error
            if (delay := next(delays, None)) is None:
                raise ConnectionError(
                    f"Could not download {repository} from the Hugging Face hub in "
                    f"{len(RETRY_DELAYS_SECONDS) + 1} attempts ({_describe_error(cause)}); check the network "
                    "connection and try again. Files that were downloaded stay in the cache."
                ) from error
            time.sleep(delay)


def _translate_permanent_error(
    error: BaseException, repository: str, revision: str | None
) -> Exception | None:
    """Return the error to raise for a failure that a retry cannot fix, or None for a transient one."""
    from huggingface_hub import errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return FileNotFoundError(
            f"{repository} is not a local path, its files at revision {revision or 'main'} are not all in "
            "the Hugging Face cache, and HF_HUB_OFFLINE is set; unset it to download them."
        )
    if isinstance(error, errors.GatedRepoError):
        return ValueError(f"{repository} is gated; accept its terms on the hub and run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(
            f"{repository} has no revision {revision!r}; pass one of its branches, tags or commit hashes."
        )
    status_code = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError) or status_code in (401, 403, 404):
        return FileNotFoundError(
            f"{repository}{f'@{revision}' if revision else ''} is neither a local path nor an accessible "
            "model on the Hugging Face hub; check the spelling, or run `hf auth login` if it is private."
        )
    if status_code not in (None, *_TRANSIENT_STATUS_CODES):
        return OSError(
            f"The Hugging Face hub rejected a request for {repository} ({_describe_error(error)})."
        )
    return None


def _describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
