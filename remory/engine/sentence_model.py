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

_RECIPE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_POOLING_FILES = "*_Pooling/config.json"
_TEXTS_AT_ONCE = 8
_LONGEST_INPUT = 8192

# From states [texts, tokens, width] and a mask [texts, tokens, 1]. Padding is on the right.
_POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "lasttoken": lambda states, mask: states[torch.arange(len(states)), mask.sum((1, 2)).long() - 1],
}


class SentenceModel:
    """Weights come from safetensors only, and no code in the folder is run."""

    def __init__(self, settings: EmbedderSettings) -> None:
        folder, device = _locate(settings), choose_device(settings.embedder_device)
        try:
            modules, options, usage = (_read_json(folder / name) for name in _RECIPE_FILES)
            self._poolings = _poolings_of(folder, modules)
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, padding_side="right", split_special_tokens=True
            )
            model = AutoModel.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"REMORY_EMBEDDER: the model in {folder} cannot be loaded: {error}") from error
        self._model = model.to(device).eval()
        positions = getattr(model.config, "max_position_embeddings", _LONGEST_INPUT)
        self._max_tokens = options.get("max_seq_length") or min(self._tokenizer.model_max_length, positions)
        self._lowers_case = bool(options.get("do_lower_case"))
        prompts = usage.get("prompts") or {}
        self._prompts = {"query": prompts.get("query"), "document": prompts.get("document") or prompts.get("passage")}
        files = hash_files(folder, (*TOKENIZER_FILES, *WEIGHT_FILES, *_RECIPE_FILES))
        self.fingerprint = hash_json([files, self._poolings])

    def __call__(self, texts: Sequence[str], purpose: Purpose) -> Embeddings:
        # Some tokenizers give no token at all for a blank text.
        prompted = [(self._prompts[purpose] or "") + (valid_unicode(text).strip() or ".") for text in texts]
        # Texts of a like length go together, so that little is spent on padding.
        order = np.argsort([len(text) for text in prompted], kind="stable")
        batches = (order[start : start + _TEXTS_AT_ONCE] for start in range(0, len(order), _TEXTS_AT_ONCE))
        vectors = torch.cat([self._embed([prompted[at] for at in batch]) for batch in batches])
        return Embeddings(vectors.numpy()[np.argsort(order)], self.fingerprint)

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> torch.Tensor:
        texts = [text.lower() for text in texts] if self._lowers_case else texts
        inputs = self._tokenizer(texts, padding=True, truncation=True, max_length=self._max_tokens, return_tensors="pt")
        states = self._model(**inputs.to(self._model.device)).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1).to(states.dtype)
        pooled = torch.cat([_POOLINGS[name](states, mask) for name in self._poolings], dim=1)
        # A text of characters that the tokenizer drops has no mean.
        return torch.nn.functional.normalize(pooled.nan_to_num(0, 0, 0), dim=1).cpu()


def _locate(settings: EmbedderSettings) -> Path:
    """Unlike an actor, it has a file in a subfolder."""
    if is_folder(settings.embedder):
        return Path(settings.embedder).expanduser()
    patterns = [*TOKENIZER_FILES, *WEIGHT_FILES, *_RECIPE_FILES, _POOLING_FILES, "*.safetensors.index.json"]
    try:
        return Path(snapshot_download(settings.embedder, revision=settings.embedder_revision, allow_patterns=patterns))
    except Exception as error:  # The hub client's errors share no base class.
        raise ConfigError(
            f"REMORY_EMBEDDER: {settings.embedder!r} is not a folder, and the hub did not serve it: {error}"
        ) from error


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _poolings_of(folder: Path, modules: list[dict[str, str]]) -> list[str]:
    """Their results are joined end to end. A model that names none gets the mean."""
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise ValueError(f"its {others[0]} module is not supported")
    config = _read_json(folder / paths["Pooling"] / "config.json") if "Pooling" in paths else {}
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    stated = config.get("pooling_mode") or flags or "mean"
    names = {
        name.removesuffix("_tokens").removesuffix("_token")
        for name in ([stated] if isinstance(stated, str) else stated)
    }
    if unknown := sorted(names - _POOLINGS.keys()):
        raise ValueError(f"its pooling, {unknown[0]}, is not supported")
    return [name for name in _POOLINGS if name in names]
