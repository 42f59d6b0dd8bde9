"""Find the files of a checkpoint: one file, the shards of an index, or the contents of a directory."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workbench.sources.files import READERS
from workbench.sources.safetensors_file import is_workbench_output
from workbench.sources.stored import check_file_has_data, resolve_referenced_file

INDEX_SUFFIX = ".index.json"
# The names that transformers gives a model's weights, the preferred one first.
SAFETENSORS_WEIGHTS_NAME, TORCH_WEIGHTS_NAME = "model.safetensors", "pytorch_model.bin"
SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)(?P<suffix>\.\w+)")
_NON_WEIGHT_FILE_NAME = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state.*)\.\w+|.*\.[ct]sv", re.IGNORECASE
)


class CheckpointFiles(NamedTuple):
    paths: list[Path]
    weight_map: dict[str, str]  # the file of each tensor, if there is an index


def find_checkpoint_files(path: Path) -> CheckpointFiles:
    if path.is_dir():
        return _find_in_directory(path)
    if path.name.endswith(INDEX_SUFFIX):
        weight_map = read_weight_map(path)
        return CheckpointFiles(
            _require_shards(path.parent / name for name in sorted(set(weight_map.values()))), weight_map
        )
    # llama.cpp accepts any shard of a split model as its path.
    return CheckpointFiles(_add_sibling_shards([path]) if path.suffix.lower() == ".gguf" else [path], {})


def find_index(directory: Path, weights_name: str) -> Path | None:
    """Return the directory's shard index for the file type of `weights_name`, if it has one."""
    indexes = sorted(directory.glob(f"[!.]*{Path(weights_name).suffix}{INDEX_SUFFIX}"))
    if (standard_index := directory / f"{weights_name}{INDEX_SUFFIX}") in indexes:
        return standard_index
    if len(indexes) > 1:
        raise ValueError(
            f"{directory} contains several checkpoints; pass one index, such as {indexes[0].name}."
        )
    return indexes[0] if indexes else None


def read_weight_map(index_path: Path) -> dict[str, str]:
    """Read the file name of each tensor, relative to the index's directory."""
    weight_map = read_json_object(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise ValueError(
            f"{index_path} has no weight_map of tensor names to files; download or save it again."
        )
    for name in set(weight_map.values()):
        resolve_referenced_file(index_path, name)
    return weight_map


def read_json_object(path: Path) -> dict[str, Any]:
    check_file_has_data(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); download or save it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not contain a JSON object; download or save it again.")
    return content


def _find_in_directory(directory: Path) -> CheckpointFiles:
    candidates = [
        path
        for path in sorted(directory.glob("[!.]*"))
        if path.suffix.lower() in READERS
        and not path.is_dir()
        and not _NON_WEIGHT_FILE_NAME.fullmatch(path.name)
    ]
    safetensors_paths = [path for path in candidates if path.suffix == ".safetensors"]
    for weights_name in (SAFETENSORS_WEIGHTS_NAME, TORCH_WEIGHTS_NAME):
        if weights_path := (
            directory / weights_name
            if (directory / weights_name).is_file()
            else find_index(directory, weights_name)
        ):
            return find_checkpoint_files(weights_path)
        quantized_outputs = [path for path in safetensors_paths if is_workbench_output(path)]
        if len(quantized_outputs) < len(candidates):  # quantized outputs may be saved beside their source
            candidates = [path for path in candidates if path not in quantized_outputs]
            safetensors_paths = [path for path in safetensors_paths if path not in quantized_outputs]
        if safetensors_paths:
            return CheckpointFiles(_add_sibling_shards(safetensors_paths), {})
    if not candidates:
        raise FileNotFoundError(
            f"{directory} contains no weights, such as a .safetensors file; pass a directory that does."
        )
    checkpoint_names = {SHARD_NAME.sub(r"\g<stem>\g<suffix>", path.name) for path in candidates}
    if len(checkpoint_names) > 1 and any(path.suffix != ".npy" for path in candidates):
        raise ValueError(
            f"{directory} contains several checkpoints; pass one file, such as {candidates[0].name}."
        )
    return CheckpointFiles(_add_sibling_shards(candidates), {})


def _add_sibling_shards(paths: list[Path]) -> list[Path]:
    """Return `paths` and all the other shards that their numbering implies."""

    def iterate_implied_shards(path: Path) -> Iterator[Path]:
        shard = SHARD_NAME.fullmatch(path.name)
        if shard and (pattern := (shard["stem"], len(shard["number"]), shard["total"])) not in patterns:
            patterns.add(pattern)
            stem, width, total = pattern
            first_number = 0 if int(shard["number"]) == 0 else 1
            for number in range(1, int(total) + first_number):
                yield path.with_name(f"{stem}-{number:0{width}}-of-{total}{shard['suffix']}")

    patterns: set[tuple[str, int, str]] = set()
    return sorted(
        {
            *_require_shards(paths),
            *_require_shards(sibling for path in paths for sibling in iterate_implied_shards(path)),
        }
    )


def _require_shards(shards: Iterable[Path]) -> list[Path]:
    existing_paths = []
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"The shard {shard} is missing; download the whole checkpoint again.")
        existing_paths.append(shard)
    return existing_paths
