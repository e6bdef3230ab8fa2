"""Refuses a checkpoint that is made for code in its own repository, which is never run."""

from __future__ import annotations

from minivllm.config.checkpoint.hf_fields import Fields
from minivllm.config.family import MODELS_PACKAGE, family_of_config
from minivllm.protocol.errors import ConfigError

_POOLING_CLASSES = (
    "AutoModel",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
)


def check_auto_map(fields: Fields, model_class: str | None, *, is_pooling: bool) -> None:
    """config.json's auto_map names the classes that transformers loads with trust_remote_code.

    A generating class that is named after its architecture counts as a copy of transformers' class,
    since many were published before transformers had it. The name proves nothing for a pooling
    model: gte-Qwen2 and stella have a Qwen2Model of their own, whose attention is bidirectional.
    """
    if model_class and not model_class.startswith(f"{MODELS_PACKAGE}."):
        return  # the user registered a class for this architecture
    auto_map = fields.get("auto_map")
    if not isinstance(auto_map, dict):
        return
    classes = {k: str(v) for k, v in auto_map.items() if v and k.startswith("AutoModel")}
    is_copy = family_of_config(fields).auto_map_is_copy
    own = [classes[k] for k in _POOLING_CLASSES if k in classes and is_pooling and not is_copy]
    # Find the causal LM class. Some repositories list it only under AutoModel.
    generator = classes.get("AutoModelForCausalLM") or classes.get("AutoModel")
    names = [str(name) for name in fields.get("architectures") or []]
    families = {_family(name) for name in names or [str(fields.get("model_type"))]}
    if generator and _family(generator.rpartition(".")[2]) not in families:
        own.append(generator)
    if own:
        raise ConfigError(
            f"The model's auto_map names {own[0]}, a class in its repository. minivllm never runs "
            f"such code, and {names[0] if names else 'the built-in class'} may compute something "
            "else, such as causal in place of bidirectional attention. Choose another model. If "
            "you know that the two agree, pass --hf-overrides '{\"auto_map\": null}'."
        )


def _family(class_name: str) -> str:
    """qwen2 for Qwen2Model, Qwen2ForCausalLM and Qwen2ForSequenceClassification."""
    return class_name.partition("For")[0].removesuffix("Model").removesuffix("LMHead").lower()
