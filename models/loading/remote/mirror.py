"""Gives a remote checkpoint a folder on this node, its *mirror*, without fetching its weights.

A mirror is named for its revision. It has copies of the configs and the tokenizer, and a `PartialFile` for each weight
file, so it opens as any checkpoint does. torch's own files have no header to read apart, and are fetched whole.
"""

import contextlib
import fnmatch
import hashlib
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from shoal.configs import private_files
from shoal.configs.errors import StartupError
from shoal.models.loading import hub
from shoal.models.loading.hub_releases import known_options
from shoal.models.loading.node_cache import checkpoint_cache, locked
from shoal.models.loading.progress import ProgressBar
from shoal.models.loading.pytorch_files import as_safetensors, is_pytorch_file
from shoal.models.loading.remote.hub_ranges import RangesUnsupportedError
from shoal.models.loading.remote.object_store import ObjectInfo, is_object_url, list_objects, read_object
from shoal.models.loading.remote.partial_file import NUM_CONNECTIONS, PartialFile, RemoteFile, split_into_pieces

_NUM_WHOLE_DOWNLOADS = 8


def locate_checkpoint(model: str, revision: str | None = None, *, may_download_weights: bool = True) -> Path:
    """Returns a folder for a model that is given by its path, its name on the hub, or an `s3://` or `gs://` URL.

    What this node has already is used without asking anyone. Without `may_download_weights`, the folder of a hub model
    whose weights can only be fetched whole lacks them. Raises StartupError.
    """
    if is_object_url(model):
        return _mirror_objects(model.rstrip("/"), revision)
    if "://" in model:
        raise StartupError(f"a model's URL must begin with s3:// or gs://, not {model.partition('://')[0]}://")
    return hub.find_complete_model(model, revision) or _mirror_hub_model(model, revision, may_download_weights)


def locate_draft_model(name: str) -> Path:
    """Returns the folder of a draft model or head. A head has no tokenizer."""
    return hub.find_complete_head(name) or locate_checkpoint(name)


def checkpoint_files(folder: Path) -> list[Path]:
    """Returns the files from which another node can open a checkpoint. It fetches remote weights for itself."""
    return [*hub.model_files(folder), *(file.source_path for file in _partial_files(folder).values())]


def whole_weight_files(folder: Path) -> list[Path]:
    """Returns safetensors files with all of a checkpoint's weights, after fetching and converting what is needed."""
    partial = _partial_files(folder)
    return as_safetensors([partial[path].fetch_all() if path in partial else path for path in hub.weight_files(folder)])


def download_whole_hub_files(folder: Path) -> None:
    """Downloads a hub mirror's weight files into the Hugging Face cache, and links them into the mirror.

    That is for a rank that needs every byte. The hub's client is then the fastest, and other programs share its cache.
    """
    remotes = {path: file.remote for path, file in _partial_files(folder).items()}
    remotes = {path: remote for path, remote in remotes.items() if not is_object_url(remote.model)}
    if not remotes:
        return
    progress = ProgressBar("downloading weights", sum(remote.size_bytes for remote in remotes.values()), "B")

    class FileBar(tqdm):
        """Takes the place of the bar that the hub's client shows for each file."""

        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            progress.advance(int(n or 0))

        def update_transfer(self, n: float | None = 1) -> None:
            """Keeps Xet from adding a second bar, for the compressed bytes."""

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            """Belongs to that second bar too."""

    bar_option = known_options(huggingface_hub.hf_hub_download, tqdm_class=FileBar)

    def download(path: Path, remote: RemoteFile) -> None:
        with hub.hub_errors(remote.model, remote.version):
            whole = huggingface_hub.hf_hub_download(remote.model, remote.name, revision=remote.version, **bar_option)
            with locked(folder / "links.lock"):
                if not path.exists():
                    path.unlink(missing_ok=True)  # a link whose file has left the cache
                    path.symlink_to(whole)

    with progress, ThreadPoolExecutor(_NUM_WHOLE_DOWNLOADS) as downloads:
        list(downloads.map(download, remotes.keys(), remotes.values()))


def _partial_files(folder: Path) -> dict[Path, PartialFile]:
    """Returns what stands in for each of a folder's weight files that is remote."""
    found = {path: PartialFile.find(path) for path in hub.weight_files(folder)}
    return {path: file for path, file in found.items() if file}


def _mirror_hub_model(model: str, revision: str | None, may_download_weights: bool) -> Path:
    """Returns a hub model's mirror, or its snapshot in the Hugging Face cache if its weights must be fetched whole."""
    mirrors = _mirrors_of(f"{constants.ENDPOINT}/{model}")
    cached = hub.find_snapshot(model, revision)
    if cached and (mirrors / cached.name).exists():
        return mirrors / cached.name
    snapshot, names = hub.download_metadata(model, revision)
    weight_names = _check_weight_names(model, hub.weight_file_names(snapshot, names), names)
    missing = [name for name in weight_names if not (snapshot / name).exists()]
    # A file that is in the cache gets a stand-in too, which serves if the cache is cleared.
    remotes = _describe_hub_files(model, snapshot.name, weight_names) if missing else {}
    if missing and remotes.keys() >= set(missing):
        with contextlib.suppress(RangesUnsupportedError), _scratch_folder(mirrors) as scratch:
            for path in hub.model_files(snapshot):
                name = path.relative_to(snapshot).as_posix()
                private_files.make_folder((scratch / name).parent)
                if name in weight_names:
                    (scratch / name).symlink_to(path)
                else:
                    shutil.copyfile(path, scratch / name)
            _add_partial_files(scratch, remotes.values())
            return _publish(scratch, mirrors / snapshot.name)
    if may_download_weights:
        hub.download_files(model, snapshot, missing)
    return snapshot


def _describe_hub_files(model: str, commit: str, names: Collection[str]) -> dict[str, RemoteFile]:
    """Describes those of a commit's files that can be read in parts: safetensors that the hub keeps as large files."""
    if not names or any(is_pytorch_file(Path(name)) for name in names):
        return {}
    with hub.hub_errors(model, commit):
        listing = huggingface_hub.HfApi().list_repo_tree(model, revision=commit, recursive=True)
        return {
            file.path: RemoteFile(model, file.path, commit, file.size, file.lfs.sha256)
            for file in listing
            if isinstance(file, RepoFile) and file.path in names and file.lfs
        }


def _mirror_objects(url: str, revision: str | None) -> Path:
    """Returns the mirror of the objects under a URL. Its revision is a hash of their names, sizes and ETags."""
    if "@" in url.partition("://")[2].partition("/")[0]:
        raise StartupError("a model's URL must hold no credentials; give them in AWS_* or GOOGLE_* variables")
    hub.refuse_gguf(url, [url])
    mirrors = _mirrors_of(url)
    if revision and not re.fullmatch("[0-9a-f]{40}", revision):
        raise StartupError(f"--revision is for hub models, and {url} is in an object store")
    if revision and (mirrors / revision).exists():
        return mirrors / revision
    objects = {name: info for name, info in list_objects(url).items() if _is_plain_name(name)}
    hub.refuse_gguf(url, objects)
    if "config.json" not in objects:
        raise StartupError(f"{url} has no config.json")
    with _scratch_folder(mirrors) as scratch:
        metadata = [name for name in objects if any(fnmatch.fnmatch(name, p) for p in hub.METADATA_PATTERNS)]
        _download_objects(url, {name: objects[name] for name in metadata}, scratch)
        modules = hub.module_weight_names(scratch, objects)
        weights = _check_weight_names(url, hub.weight_file_names(scratch, objects), objects)
        found = _hash([(name, *objects[name]) for name in sorted([*metadata, *modules, *weights])])[:40]
        if revision not in (None, found):
            raise StartupError(f"{url} has changed since the fleet started; start it again to serve the new files")
        if (mirrors / found).exists():
            return mirrors / found
        whole = [*modules, *(name for name in weights if is_pytorch_file(Path(name)))]
        _download_objects(url, {name: objects[name] for name in whole}, scratch)
        partial = {name: objects[name] for name in weights if name not in whole}
        remotes = [RemoteFile(url, name, info.etag, info.size_bytes, _hash([*info])) for name, info in partial.items()]
        _add_partial_files(scratch, remotes)
        return _publish(scratch, mirrors / found)


def _download_objects(url: str, objects: Mapping[str, ObjectInfo], folder: Path) -> None:
    """Copies whole objects into a folder, several at a time."""

    def download(name: str, info: ObjectInfo) -> None:
        with private_files.open_file(folder / name) as file:
            for piece in split_into_pieces(range(info.size_bytes)):
                file.write(read_object(url, name, info.etag, piece))

    with ThreadPoolExecutor(NUM_CONNECTIONS) as connections:
        list(connections.map(download, objects.keys(), objects.values()))


def _add_partial_files(folder: Path, remotes: Iterable[RemoteFile]) -> None:
    """Puts a stand-in for each remote weight file in a folder, with the file's header."""
    files = [PartialFile(folder / remote.name, remote) for remote in remotes]
    for file in files:
        file.save_source()
    if [file.remote.name for file in files] == [hub.SAFETENSORS_FILE]:
        for name in hub.INDEX_FILES:  # one that is left over would take precedence over the stand-in
            (folder / name).unlink(missing_ok=True)
    with ThreadPoolExecutor(NUM_CONNECTIONS) as connections:
        list(connections.map(PartialFile.fetch_header, files))


def _check_weight_names(model: str, weight_names: list[str], names: Collection[str]) -> list[str]:
    """Returns `weight_names`, or raises StartupError unless all are among a remote checkpoint's files `names`."""
    for name in weight_names:
        if name not in names or not _is_plain_name(name):
            raise StartupError(f"{model} has no {name}")
    return weight_names


def _is_plain_name(name: str) -> bool:
    """Returns whether a remote file's name stays within the folder that it is joined to."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _mirrors_of(source: str) -> Path:
    """Returns the folder that holds the mirrors of all of a source's revisions."""
    readable = re.sub(r"[^\w.-]", "-", source.rpartition("/")[2])[:80]
    return checkpoint_cache() / "remote" / f"{readable}-{_hash(source)[:16]}"


@contextlib.contextmanager
def _scratch_folder(mirrors: Path) -> Iterator[Path]:
    """Yields a folder in which to build a mirror, which is removed unless it has been published."""
    try:
        private_files.make_folder(mirrors)
        with tempfile.TemporaryDirectory(prefix=".", dir=mirrors) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise StartupError(f"cannot keep the model's files in {mirrors}: {error.strerror}") from None


def _publish(scratch: Path, mirror: Path) -> Path:
    """Gives a finished mirror its name, unless another process has been quicker, and returns it."""
    with locked(mirror.with_name("publish.lock")):
        if not mirror.exists():
            scratch.rename(mirror)
    return mirror


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
