"""Finds the folder of a Hugging Face model, and downloads its files. Those never include code."""

import json
import re
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from profiler.errors import InputError, summarise
from profiler.files import decode_text

PREFIX = "hf:"
CONFIG, PREPROCESSOR, PIPELINE = "config.json", "preprocessor_config.json", "model_index.json"
_WEIGHTS = "model.safetensors", "diffusion_pytorch_model.safetensors"
_INDEX = ".index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)", re.ASCII)

OnDownload = Callable[[str, int | None], None]  # This is told of each file, and of its bytes.


def absolute_hub_source(source: str) -> str:
    """Makes a folder's path absolute, and checks the form of a name on the hub."""
    name = source.removeprefix(PREFIX)
    if name and (folder := Path(name).expanduser()).is_dir():
        return f"{PREFIX}{folder.resolve()}"
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no folder {name[:200]!r}. Give a folder, or hf:ORG/NAME.")
    return source


def model_folder(source: str, on_download: OnDownload | None = None) -> Path:
    """Returns the folder with the model's files. Without `on_download`, any cached one will do."""
    name = absolute_hub_source(source).removeprefix(PREFIX)
    folder = Path(name) if Path(name).is_absolute() else _from_hub(name, on_download)
    if (folder / CONFIG).is_file():
        return folder
    if (folder / PIPELINE).is_file():
        parts = [key for key, it in read_json(folder / PIPELINE).items() if _is_model(key, it)]
        listed = ", ".join(f"{source}/{part}" for part in parts)
        raise InputError(f"{name} is a pipeline. Name one of its models: {listed}.")
    raise InputError(f"{name} has no {CONFIG}. Give a model that `save_pretrained` wrote.")


def library_for(name: str, config: dict[str, Any]) -> str:
    """Returns the name of the library that a model needs. Raises InputError if that is missing."""
    if not find_spec(library := "diffusers" if "_class_name" in config else "transformers"):
        raise InputError(f"{name} needs {library}. Install it.")
    return library


def has_weights(folder: Path) -> bool:
    """Returns whether the folder has all of a model's weights as safetensors."""
    for name in _WEIGHTS:
        if (index := folder / f"{name}{_INDEX}").is_file():
            return all((folder / shard).is_file() for shard in _shards(index))
    return any((folder / name).is_file() for name in _WEIGHTS)


def read_json(file: Path) -> dict[str, Any]:
    """Reads one of a model's small files."""
    try:
        return dict(json.loads(decode_text(file.read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {summarise(error)}. Get it again.") from None


def _is_model(key: str, entry: Any) -> bool:
    is_part = isinstance(entry, list) and all(entry)
    return is_part and not re.search("scheduler|tokenizer|extractor|processor", key)


def _shards(index: Path) -> list[str]:
    return sorted({Path(it).name for it in read_json(index).get("weight_map", {}).values()})


def _from_hub(name: str, on_download: OnDownload | None) -> Path:
    try:
        hub = import_module("huggingface_hub")
    except ImportError:
        raise InputError(f"{PREFIX}{name} needs transformers or diffusers. Install one.") from None
    repository, inside = _HUB_NAME.findall(name)[0]

    def cached(file: str) -> Path | None:
        found = hub.try_to_load_from_cache(repository, f"{inside}/{file}".lstrip("/"))
        return Path(found) if isinstance(found, str) else None

    def download(file: str) -> Path | None:
        path = f"{inside}/{file}".lstrip("/")
        if path not in listed:
            return None
        if on_download and not cached(file):
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, path)).size
            on_download(f"{repository}/{path}", size)
        return Path(hub.hf_hub_download(repository, path))

    if (config := cached(CONFIG)) and (has_weights(config.parent) or not on_download):
        return config.parent
    try:
        listed = {it.rfilename for it in hub.model_info(repository).siblings}
        if not (config := download(CONFIG) or download(PIPELINE)):
            raise InputError(f"{name} has no {CONFIG}. Give a model of transformers or diffusers.")
        if config.name == CONFIG:
            library_for(name, read_json(config))  # Without it, the weights would be of no use.
            download(PREPROCESSOR)
            files = (download(it + end) for it in _WEIGHTS for end in ("", _INDEX))
            weights = next(filter(None, files), None)
            for shard in _shards(weights) if weights and weights.name.endswith(_INDEX) else ():
                download(shard)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot get {name} from the hub: {summarise(error)}. Check the name and your login, "
            "or give a folder."
        ) from None
    return config.parent
