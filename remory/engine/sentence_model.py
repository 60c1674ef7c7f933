"""A sentence-transformers model, run with plain Transformers."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoTokenizer

from remory.engine.protocol import Embeddings, Purpose
from remory.errors import ConfigError
from remory.hashing import hash_json
from remory.history.messages import valid_unicode
from remory.model.loading import TOKENIZER_FILES, WEIGHT_FILES, choose_device, hash_files, is_folder
from remory.settings import EmbedderSettings

_MODULES_FILE = "modules.json"
_OPTIONS_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
_HASHED_FILES = (*TOKENIZER_FILES, *WEIGHT_FILES, _MODULES_FILE, _OPTIONS_FILE, _PROMPTS_FILE)
_DOWNLOADED_FILES = (*_HASHED_FILES, "*_Pooling/config.json", "*.safetensors.index.json")
_TEXTS_AT_ONCE = 8
_LONGEST_INPUT = 8192

# Each takes states [texts, tokens, width] and a mask [texts, tokens, 1]. Padding is on the right.
_POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "lasttoken": lambda states, mask: states[
        torch.arange(len(states)), mask.sum((1, 2)).long() - 1
    ],
}


class SentenceModel:
    """Embeds texts. Only safetensors are read, and no code in the model's folder is run."""

    def __init__(self, settings: EmbedderSettings) -> None:
        folder = _locate(settings)
        device = choose_device(settings.embedder_device)
        try:
            modules = _read_json(folder / _MODULES_FILE)
            options = _read_json(folder / _OPTIONS_FILE)
            usage = _read_json(folder / _PROMPTS_FILE)
            self._poolings = _poolings_of(folder, modules)
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, padding_side="right", split_special_tokens=True
            )
            model = AutoModel.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(
                f"REMORY_EMBEDDER: the model in {folder} cannot be loaded: {error}"
            ) from error
        self._model = model.to(device).eval()
        positions = getattr(model.config, "max_position_embeddings", _LONGEST_INPUT)
        stated_length = options.get("max_seq_length")
        self._max_tokens = stated_length or min(self._tokenizer.model_max_length, positions)
        self._lowers_case = bool(options.get("do_lower_case"))
        prompts = usage.get("prompts") or {}
        self._prompts = {
            "query": prompts.get("query"),
            "document": prompts.get("document") or prompts.get("passage"),
        }
        self.fingerprint = hash_json([hash_files(folder, _HASHED_FILES), self._poolings])

    def __call__(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        prompt = self._prompts[purpose] or ""
        # Some tokenizers give no token at all for a blank text.
        prompted = [prompt + (valid_unicode(text).strip() or ".") for text in texts]
        # Texts of a like length go together, so that little is spent on padding.
        order = np.argsort([len(text) for text in prompted], kind="stable")
        batches = []
        for start in range(0, len(order), _TEXTS_AT_ONCE):
            batch = [prompted[index] for index in order[start : start + _TEXTS_AT_ONCE]]
            batches.append(self._embed(batch))
        vectors_by_length = torch.cat(batches).numpy()
        return Embeddings(vectors_by_length[np.argsort(order)], self.fingerprint)

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> torch.Tensor:
        if self._lowers_case:
            texts = [text.lower() for text in texts]
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=self._max_tokens, return_tensors="pt"
        )
        states = self._model(**inputs.to(self._model.device)).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1).to(states.dtype)
        pooled = torch.cat([_POOLINGS[name](states, mask) for name in self._poolings], dim=1)
        # A text of characters that the tokenizer drops has no mean.
        return torch.nn.functional.normalize(pooled.nan_to_num(0, 0, 0), dim=1).cpu()


def _locate(settings: EmbedderSettings) -> Path:
    """Return the model's folder. `loading.locate` would leave out the file in a subfolder."""
    name = settings.embedder
    if is_folder(name):
        return Path(name).expanduser()
    try:
        folder = snapshot_download(
            name, revision=settings.embedder_revision, allow_patterns=list(_DOWNLOADED_FILES)
        )
    except Exception as error:  # The hub client's errors share no base class.
        raise ConfigError(
            f"REMORY_EMBEDDER: {name!r} is not a folder, and the hub did not serve it: {error}"
        ) from error
    return Path(folder)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _poolings_of(folder: Path, modules: list[dict[str, str]]) -> list[str]:
    """Return the names of the model's poolings, whose results are joined end to end."""
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    other_modules = paths.keys() - {"Transformer", "Pooling", "Normalize"}
    if other_modules:
        raise ValueError(f"its {min(other_modules)} module is not supported")
    config = _read_json(folder / paths["Pooling"] / "config.json") if "Pooling" in paths else {}
    names = {
        name.removesuffix("_tokens").removesuffix("_token") for name in _stated_poolings(config)
    }
    unknown = names - _POOLINGS.keys()
    if unknown:
        raise ValueError(f"its pooling, {min(unknown)}, is not supported")
    return [name for name in _POOLINGS if name in names]


def _stated_poolings(config: dict[str, Any]) -> list[str]:
    """Read poolings given by name, as a list, or as flags. A model with none gets the mean."""
    stated = config.get("pooling_mode")
    if stated:
        return [stated] if isinstance(stated, str) else list(stated)
    flags = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    return [flag.removeprefix("pooling_mode_") for flag in flags] or ["mean"]
