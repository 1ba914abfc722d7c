"""Chooses the task of a transformers model from what its checkpoint holds."""

from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from ...errors import InputError
from .. import options
from ..config import Config
from ..modeling.pretrained import Pretrained
from .pooling import saved_modules

# In the order in which they are tried: BART, for one, is also a masked and a causal language model.
HEADS: dict[str, tuple[str, Any]] = {
    "speech2text": ("AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "ctc": ("AutoModelForCTC", modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "text-classification": (
        "AutoModelForSequenceClassification",
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "image-classification": (
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
TASKS = (*HEADS, "embedding")
TEXT_TASKS = ("seq2seq", "masked", "causal", "text-classification")
OWN_RECIPES = {"clip": "clip", "xlnet": "xlnet", "wav2vec2-conformer": "conformer"}


@dataclass(frozen=True)
class Choice:
    task: str
    reason: str


def choose_task(pretrained: Pretrained, config: Config) -> Choice:
    model_config = pretrained.config()
    family, saved_as = model_config.model_type, model_config.architectures or []
    possible = [task for task in HEADS if _has_head(model_config, task)]
    reads_text = any(task in TEXT_TASKS for task in possible) or hasattr(model_config, "vocab_size")
    if options.lookup(config, "model.task") is not None:
        task = options.choice(config, "model.task", TASKS, "")
        if task not in possible and not (task == "embedding" and reads_text):
            raise InputError(f"model.task={task}: transformers has no such head for a {family} model.")
        return Choice(task, "set in model.task")
    # Such a checkpoint's config often still names the head of the model that it was made from.
    if "Pooling" in dict(saved_modules(pretrained)):
        return Choice("embedding", "saved by sentence-transformers")

    saved = [task for task in possible if _was_saved_for(model_config, task)]
    if family in OWN_RECIPES and not (saved and saved[0].endswith("classification")):
        return Choice(OWN_RECIPES[family], f"a {family} model")
    if saved and (saved[0] != "masked" or _holds(pretrained, model_config, "masked")):
        return Choice(saved[0], f"saved as {saved_as[0]}")
    if not possible:
        raise InputError(
            f"{pretrained.name} is a {family} model. hf: trains these tasks: {', '.join(TASKS)}. "
            "For another, write a recipe (`orchestrate init`)."
        )
    if possible[0] in TEXT_TASKS and pretrained.is_unread and not pretrained.has_weights():
        guess = "embedding" if possible[0] == "masked" and _has_no_head(saved_as) else possible[0]
        return Choice(guess, "a guess, as only its weights would tell; model.task sets it")
    if possible[0] not in TEXT_TASKS or not pretrained.has_weights():
        return Choice(possible[0], f"the usual task of a {family} model")
    for task in possible:
        if _holds(pretrained, model_config, task):
            return Choice(task, "the checkpoint holds its head")
    if saved or _has_no_head(saved_as):
        return Choice("embedding", "the checkpoint holds no head")
    raise InputError(
        f"{pretrained.name} was saved as {saved_as[0]}, a task that hf: does not train. To train its body "
        f"with a new head or none, set model.task to one of {', '.join([*possible, 'embedding'])}."
    )


def _has_no_head(architectures: list[str]) -> bool:
    return all(name.endswith("Model") for name in architectures)


def _has_head(model_config: PreTrainedConfig, task: str) -> bool:
    auto_class, classes = HEADS[task]
    return model_config.model_type in classes or auto_class in (getattr(model_config, "auto_map", None) or {})


def _was_saved_for(model_config: PreTrainedConfig, task: str) -> bool:
    auto_class, classes = HEADS[task]
    known = classes.get(model_config.model_type, ())
    own_code = (getattr(model_config, "auto_map", None) or {}).get(auto_class, "")
    names = {*([known] if isinstance(known, str) else known), own_code.rpartition(".")[2]}
    return bool(names.intersection(model_config.architectures or ()))


def _holds(pretrained: Pretrained, model_config: PreTrainedConfig, task: str) -> bool:
    if not pretrained.has_weights():
        return True
    return not pretrained.lacking(getattr(transformers, HEADS[task][0]), model_config)
