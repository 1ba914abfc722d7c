"""Loads models, configs and tokenizers from the hub or a folder."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ...errors import InputError
from .. import extras, options
from ..config import Config

WEIGHT_SUFFIXES = (".safetensors", ".bin")
HALF_DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "BF16": "bfloat16", "F16": "float16"}
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "spiece.model")
SENTENCEPIECE_FILES = (
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "source.spm",
)
# A trial saves its weights with no tokenizer, so this field of their config says which one they go with.
TOKENIZER_FIELD = "orchestrate_tokenizer"
LEARNT = "learnt"


class Pretrained:
    def __init__(self, name: str, config: Config) -> None:
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        self._trusted = options.flag(config, "model.trust_remote_code", False)
        self.is_unread = options.text(config, "model.weights") == "unread"  # which only `plan` sets
        self.is_random = not self.is_unread and (
            options.choice(config, "model.weights", ("pretrained", "random"), "pretrained") == "random"
        )
        # A tokenizer from elsewhere has revisions of its own.
        is_the_model = name == (options.text(config, "model.pretrained") or name)
        self._revision = options.text(config, "model.revision") if is_the_model else None
        if self._revision and Path(self.name).is_dir():
            raise InputError(f"model.revision is for a model on the hub, and {self.name} is a folder.")

    @classmethod
    def named_in(cls, config: Config, key: str = "model.pretrained") -> "Pretrained | None":
        name = options.text(config, key)
        return cls(name, config) if name else None

    def config(self, *model_types: str) -> PreTrainedConfig:
        found = _load(AutoConfig, self.name, self._trusted, revision=self._revision)
        if model_types and found.model_type not in model_types:
            raise InputError(
                f"{self.name} is a {found.model_type} model, not {' or '.join(model_types)}. "
                f"Try the recipe hf:{self.name}."
            )
        return found

    def model_type(self) -> str | None:
        """Also of the recipes' own models, which AutoConfig does not know."""
        with _explained(self.name):
            stored = PreTrainedConfig.get_config_dict(self.name, revision=self._revision)[0]
        return stored.get("model_type")

    def own_config(self, config_class: Any) -> Any:
        if (found := self.model_type()) != config_class.model_type:
            raise InputError(
                f"{self.name} must hold weights that this recipe saved, but its model type is {found}."
            )
        return _load(config_class, self.name, self._trusted, revision=self._revision)

    def has_weights(self) -> bool:
        """Whether there are weights to load, and the user wants them."""
        folder = Path(self.name)
        if not folder.is_dir():
            return not (self.is_random or self.is_unread)
        return not self.is_random and any(file.suffix in WEIGHT_SUFFIXES for file in folder.iterdir())

    def model(self, model_class: Any, model_config: PreTrainedConfig, **arguments: Any) -> PreTrainedModel:
        """In fp32. Its `new_modules` name those with weights that the checkpoint does not give."""
        model: Any
        if self.is_unread:
            new_modules = self.lacking(model_class, model_config) if self.has_weights() else []
            model = self._from_config(model_class, model_config)
        elif self.has_weights():
            model, new_modules = self._loaded(model_class, model_config, dtype=torch.float32, **arguments)
        elif self.is_random or _weights_have_no_storage():
            model, new_modules = self._from_config(model_class, model_config), []
        else:
            raise InputError(f"{self.name} holds no weights. To draw them, set model.weights=random.")
        model.new_modules = new_modules
        return model

    def lacking(self, model_class: Any, model_config: PreTrainedConfig) -> list[str]:
        """The modules that would start out random. Left in their saved dtype, the weights load cheaply."""
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            with torch.random.fork_rng(devices=[]):
                settings = copy.deepcopy(model_config)
                return self._loaded(model_class, settings, dtype="auto", ignore_mismatched_sizes=True)[1]
        finally:
            transformers.logging.set_verbosity(verbosity)

    def saved_dtype(self) -> str | None:
        """`from_pretrained`'s default, if it has 16 bits: the config's dtype, or else the first weight's."""
        if self.is_random:
            return None
        stored = self.json("config.json") or {}
        if named := stored.get("dtype") or stored.get("torch_dtype"):
            return HALF_DTYPES.get(str(named))
        shards = (self.json("model.safetensors.index.json") or {}).get("weight_map", {}).values()
        if (path := self.file(min(shards, default="model.safetensors"))) is None:
            return None
        with safetensors.safe_open(path, "pt") as weights:
            dtypes = (weights.get_slice(key).get_dtype() for key in weights.offset_keys())
            return HALF_DTYPES.get(next((dtype for dtype in dtypes if "F" in dtype), ""))

    def file(self, file_name: str) -> Path | None:
        """One of the model's files, or None if it has none of that name."""
        return _file(self.name, file_name, self._revision)

    def json(self, file_name: str) -> Any:
        path = self.file(file_name)
        with _explained(self.name):
            return json.loads(path.read_bytes()) if path else None

    def _loaded(
        self, model_class: Any, model_config: PreTrainedConfig, **arguments: Any
    ) -> tuple[Any, list[str]]:
        transformers.logging.disable_progress_bar()
        try:
            model, report = _load(
                model_class,
                self.name,
                self._trusted,
                revision=self._revision,
                config=model_config,
                output_loading_info=True,
                **arguments,
            )
        except RuntimeError as error:
            if "mismatch" not in str(error):
                raise
            raise InputError(f"{self.name}: its weights do not fit the sizes set in model.*.") from error
        new = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        owners = {name.rpartition(".")[0] for name, _ in model.named_parameters() if name in new}
        # A module that has submodules, and one new parameter of its own, is not new.
        return model, sorted(name for name in owners if not list(model.get_submodule(name).children()))

    def _from_config(self, model_class: Any, model_config: PreTrainedConfig) -> PreTrainedModel:
        with _explained(self.name):
            if model_class.__name__.startswith("Auto"):
                return model_class.from_config(
                    model_config, dtype=torch.float32, trust_remote_code=self._trusted
                )
            return model_class._from_config(model_config, dtype=torch.float32)

    def tokenizer(self) -> Any:
        tokenizer = self.optional_tokenizer()
        if tokenizer is None:
            raise InputError(f"Found no tokenizer at {self.name}. Name one in model.tokenizer.")
        return tokenizer

    def optional_tokenizer(self) -> Any:
        """Its own, or else the one with which a trial trained it."""
        name = self.name if self.has(*TOKENIZER_FILES) else self.recorded_tokenizer()
        if not name or _is_learnt(name):
            return None
        revision = self._revision if name == self.name else None
        if not any(_file(name, file, revision) for file in TOKENIZER_FILES):
            return None
        # Without the library, transformers blames the config, or asks for another one.
        is_fast = _file(name, "tokenizer.json", revision)
        if not is_fast and any(_file(name, file, revision) for file in SENTENCEPIECE_FILES):
            extras.require("sentencepiece", f"The tokenizer of {name}")
        return _load_once(transformers.AutoTokenizer, name, self._trusted, revision=revision)

    def recorded_tokenizer(self) -> str | None:
        stored = (self.json("config.json") if Path(self.name).is_dir() else None) or {}
        parts = (part for part in (stored, *stored.values()) if isinstance(part, dict))
        return next((part[TOKENIZER_FIELD] for part in parts if TOKENIZER_FIELD in part), None)

    def feature_extractor(self) -> Any:
        if not self.has("preprocessor_config.json", "processor_config.json"):
            return None
        return _load_once(
            transformers.AutoFeatureExtractor, self.name, self._trusted, revision=self._revision
        )

    def image_processor(self) -> Any:
        if not self.has("preprocessor_config.json", "processor_config.json"):
            return None
        return _load_once(transformers.AutoImageProcessor, self.name, self._trusted, revision=self._revision)

    def has(self, *file_names: str) -> bool:
        return any(map(self.file, file_names))


def tokenizer_for(config: Config, pretrained: Pretrained | None) -> Any:
    """The tokenizer that the user named, or else the pretrained model's. None means: learn one."""
    if named := Pretrained.named_in(config, "model.tokenizer"):
        return None if named.name == LEARNT else named.tokenizer()
    if pretrained is None:
        return None
    tokenizer, recorded = pretrained.optional_tokenizer(), pretrained.recorded_tokenizer()
    # To trained weights, the ids of any other vocabulary are noise.
    if tokenizer is None and pretrained.has_weights() and recorded != _learnt_from(config):
        its_own = f" Its own was {recorded}." if recorded else ""
        raise InputError(
            f"Found no tokenizer at {pretrained.name}.{its_own} Name one in model.tokenizer, "
            f"or set model.tokenizer={LEARNT} to learn a vocabulary from this data."
        )
    return tokenizer


def tokenizer_origin(config: Config) -> str:
    """Where `tokenizer_for` gets this config's tokenizer, in words that hold in any working folder."""
    source = Pretrained.named_in(config, "model.tokenizer") or Pretrained.named_in(config)
    if source is None or source.name == LEARNT:
        return _learnt_from(config)
    if not Path(source.name).is_dir():
        return source.name
    if source.has(*TOKENIZER_FILES):
        return str(Path(source.name).resolve())
    return source.recorded_tokenizer() or _learnt_from(config)


def _learnt_from(config: Config) -> str:
    return f"{LEARNT} from {Path(options.text(config, 'data.path') or 'the embedded data').name}"


def _is_learnt(origin: str) -> bool:
    return origin.startswith(f"{LEARNT} from ")


def _weights_have_no_storage() -> bool:
    """Whether the model is being built as a skeleton, as `plan` builds it."""
    probe = torch.nn.Module()
    probe.register_parameter("weight", torch.nn.Parameter(torch.empty(0)))
    return probe.get_parameter("weight").is_meta


def _file(name: str, file_name: str, revision: str | None) -> Path | None:
    if not Path(name).is_dir():
        return _hub_file(name, file_name, revision)
    path = Path(name) / file_name
    return path if path.is_file() else None


@lru_cache
def _hub_file(name: str, file_name: str, revision: str | None) -> Path | None:
    try:
        path = transformers.utils.cached_file(name, file_name, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def _load(loader: Any, name: str, trusted: bool, **arguments: Any) -> Any:
    if loader.__name__.startswith("Auto"):
        arguments["trust_remote_code"] = trusted
    with _explained(name):
        return loader.from_pretrained(name, **arguments)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} runs code of its own. Allow that with model.trust_remote_code=true."
            ) from None
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name} cannot be loaded from the hub or as a folder: {reason}") from None


_load_once = lru_cache(maxsize=8)(_load)
