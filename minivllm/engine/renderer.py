"""Renderer: turns text and conversations into token ids, the same way for every entry point."""

from __future__ import annotations

import inspect
import itertools
import json
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minivllm.config import ModelConfig
from minivllm.config.reasoning import Markers, reasoning_markers
from minivllm.engine.media.chat import IMAGE_MARK, IMAGE_PARTS, image_source, show_images
from minivllm.engine.tokenizer import Vocabulary, get_tokenizer
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.inputs import TokensPrompt

if TYPE_CHECKING:
    from minivllm.engine.media.images import Images
    from minivllm.engine.parsing.dialect import Dialect

# From this many characters, tokenizing takes about a millisecond, and others should run meanwhile.
LONG_TEXT = 2048
# The type of a content part -> the key that holds its text
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Renderer:
    """Synchronous and thread-safe. Bad input raises RequestError."""

    def __init__(self, config: ModelConfig) -> None:
        self.tokenizer: Any = None  # transformers'
        self.vocabulary: Vocabulary | None = None
        self.images: Images | None = None  # if the model takes any
        self._num_ids = config.get_vocab_size()
        self._dialects: dict[str, Dialect] = {}  # by template
        if config.skip_tokenizer_init:
            return
        self.tokenizer = get_tokenizer(
            config.tokenizer,
            trust_remote_code=config.trust_remote_code,
            revision=config.tokenizer_revision,
            download_dir=config.source.download_dir,
        )
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ConfigError(
                f"minivllm needs a tokenizer with a tokenizer.json, and {config.tokenizer} has a "
                f"{type(self.tokenizer).__name__}. Name a converted one with --tokenizer."
            )
        self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer)
        self._num_ids = max(self._num_ids, self.vocabulary.size)
        if config.multimodal_config.max_images:
            from minivllm.engine.media.images import Images

            self.images = Images(config, self.vocabulary.backend)
            # The processor's template, which is the one that knows of images.
            if own := (config.source.read_json("chat_template.json") or {}).get("chat_template"):
                self.tokenizer.chat_template = own

    def render_chat(
        self, messages: Sequence[Any], *, add_special_tokens: bool = False, **options: Any
    ) -> TokensPrompt:
        """By default the template alone adds special tokens, so BOS comes once."""
        images: list[Any] = []
        text = self.chat_text(messages, images=images, **options)
        token_ids = self.encode(text, add_special_tokens=add_special_tokens, param="messages")
        prompt = TokensPrompt(prompt=text, prompt_token_ids=token_ids)
        if images:
            prompt["multi_modal_data"] = {"image": images}
        return prompt

    def chat_text(
        self,
        messages: Sequence[Any],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_call_parser: str | None = None,
        images: list[Any] | None = None,
    ) -> str:
        """Apply the chat template. Tools and calls that it ignores are put into the messages.

        The sources of the messages' images are added to `images`. Without it, they are refused.
        """
        self._need_vocabulary("Chat", "messages")
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        images = images if self.images else None
        conversation = [_message(m, f"messages[{i}]", images) for i, m in enumerate(messages)]
        template = self._pick_template(chat_template, bool(tools))
        if documents and "documents" not in template:
            raise RequestError(
                "The chat template has no place for documents, so the model would not see them. "
                "Leave them out, or use another template.",
                "documents",
            )
        variables = self._template_variables(chat_template_kwargs)
        for message in conversation:
            if message["role"] == "developer" and "developer" not in template:
                message["role"] = "system"  # most templates skip a role that they do not know
        try:
            if tools or any("tool_calls" in message for message in conversation):
                conversation = self.dialect(template).fit(conversation, tools, tool_call_parser)
            if self.images:
                apply = partial(
                    self.tokenizer.apply_chat_template, chat_template=template, tokenize=False
                )
                processor = self.images.processor
                show_images(conversation, apply, processor.token, processor.in_text)
            return self.tokenizer.apply_chat_template(
                conversation,
                chat_template=template,
                tools=tools or None,
                documents=documents or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).encode(errors="backslashreplace").decode()[:1000]
            raise RequestError(f"The chat template failed: {cause}", "messages") from error

    def dialect(self, chat_template: str | None, has_tools: bool = False) -> Dialect:
        """What the template does with tools. Some models have a second one for chats with tools."""
        from minivllm.engine.parsing.dialect import Dialect

        template = self._pick_template(chat_template, has_tools)
        if (dialect := self._dialects.get(template)) is None:
            dialect = Dialect.probe(template, self.tokenizer.apply_chat_template)
            if len(self._dialects) < 16:  # requests may bring any number
                self._dialects[template] = dialect
        return dialect

    def reasoning_markers(
        self, parser: str | None, chat_template: str | None, has_tools: bool = False
    ) -> Markers | None:
        return reasoning_markers(parser, self._pick_template(chat_template, has_tools))

    def encode(
        self, text: str, *, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        backend = self._need_vocabulary(f"Text in {param}", param).backend
        check_text(text, param)
        # tokenizer.json, or a user's call of the tokenizer, may have left these switched on.
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        if len(text) < LONG_TEXT:
            return backend.encode(text, add_special_tokens=add_special_tokens).ids
        # The batch form lets go of the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        backend = self._need_vocabulary("Decoding", "tokens").backend
        checked = check_token_ids(token_ids, self._num_ids, "tokens")
        if len(checked) < LONG_TEXT:
            return backend.decode(checked, skip_special_tokens)
        return backend.decode_batch([checked], skip_special_tokens)[0]

    def token_bytes(self, token_id: int) -> bytes:
        """The token's true bytes, also where it holds only part of a character."""
        vocabulary = self._need_vocabulary("Decoding", "tokens")
        return vocabulary.spell(*check_token_ids([token_id], self._num_ids, "tokens")).data

    def get_tokenizer(self) -> Any:
        self._need_vocabulary("get_tokenizer", "tokenizer")
        return self.tokenizer

    def _need_vocabulary(self, what: str, param: str) -> Vocabulary:
        if self.vocabulary is None:
            raise RequestError(
                f"{what} needs a tokenizer. Use token ids, or start without --skip-tokenizer-init.",
                param,
            )
        return self.vocabulary

    def _pick_template(self, given: str | None, has_tools: bool) -> str:
        self._need_vocabulary("Chat", "messages")
        try:
            template = self.tokenizer.get_chat_template(given, [] if has_tools else None)
        except ValueError:
            raise RequestError(
                "This model has no default chat template. Give one with --chat-template, "
                "use an instruction-tuned model, or send a plain prompt.",
                "messages",
            ) from None
        if not isinstance(template, str):
            raise RequestError("chat_template must be a template's text.", "chat_template")
        return template

    def _template_variables(self, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if not given:
            return {}
        if not isinstance(given, Mapping):
            raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
        # These would reach apply_chat_template as its own arguments, and not the template.
        reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters
        if names := [name for name in given if name in reserved or name == "messages"]:
            raise RequestError(
                f"chat_template_kwargs cannot set {', '.join(names)}. "
                "It holds only the template's own variables.",
                "chat_template_kwargs",
            )
        return given


def load_chat_template(template: str | os.PathLike[str]) -> str:
    """The text of a template that is given as text or as a file."""
    if not isinstance(template, str | os.PathLike):
        raise ConfigError(f"--chat-template must be a file or a Jinja template, got {template!r}.")
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return _parsed(template)
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--chat-template is neither a Jinja template nor a UTF-8 file: {error}."
        ) from error
    return _parsed(text)


def _parsed(template: str) -> str:
    """A mistake in the syntax must stop the start, and not fail every chat."""
    import jinja2

    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # transformers' own tag
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template is not valid Jinja. Mend line {error.lineno}: {error.message}"
        ) from error
    return template


def check_text(text: Any, param: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{param} must be a string, got {type(text).__name__}.", param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} must be valid Unicode, but holds the lone surrogate {text[error.start]!a}.",
            param,
        ) from None
    return text


def check_token_ids(token_ids: Any, num_ids: int, param: str) -> list[int]:
    """A new list of plain ints, each in the vocabulary. Arrays and tensors are welcome."""
    ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if not isinstance(ids, list | tuple | range):
        raise RequestError(f"{param} must be a list of token ids, got {type(ids).__name__}.", param)
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            raise RequestError(f"{param} must hold only token ids, got a {kind.__name__}.", param)
    ids = list(map(int, ids))
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < num_ids:
            raise RequestError(
                f"Token id {token} in {param} is out of vocabulary: "
                f"this model's ids go from 0 to {num_ids - 1}.",
                param,
            )
    return ids


def _message(message: Any, where: str, images: list[Any] | None) -> dict[str, Any]:
    """A copy in the form that templates expect: text content, and arguments as objects."""
    if hasattr(message, "model_dump"):  # a reply of the openai client, sent back
        message = message.model_dump()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role and content.", "messages")
    if message["role"] != "assistant" and "content" not in message:
        raise RequestError(f"{where} has no content.", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    if "reasoning" in plain:  # the field's name in templates
        plain.setdefault("reasoning_content", plain["reasoning"])
    content = plain.get("content", "")
    parts = content if isinstance(content, list | tuple) else [content]
    texts = (_part_text(part, f"{where}.content", images) for part in parts)
    runs = itertools.groupby(texts, IMAGE_MARK.__eq__)
    plain["content"] = "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
    if calls := plain.pop("tool_calls", None):
        try:
            plain["tool_calls"] = [_tool_call(call) for call in calls]
        except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
            raise RequestError(
                f"Each of {where}.tool_calls must have a function, with its name and arguments.",
                "messages",
            ) from None
    return plain


def _part_text(part: Any, where: str, images: list[Any] | None) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type", next((name for name in IMAGE_PARTS if name in part), "text"))
        if kind in IMAGE_PARTS and images is not None:
            images.append(image_source(part, where))
            return IMAGE_MARK
        if not isinstance(kind, str) or kind not in _TEXT_PARTS:
            raise RequestError(
                f"This engine takes no content of type {kind!a:.80}. "
                f"Send only text{'' if images is None else ' and images'} in {where}.",
                "messages",
            )
        part = part.get(_TEXT_PARTS[kind])
    if not isinstance(part, str):
        raise RequestError(f"{where} must be a string or a list of text parts.", "messages")
    return part


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:  # a reply that was cut off must not end the conversation
            arguments = {"INVALID_JSON": arguments}
    return {**call, "function": {**call["function"], "arguments": arguments}}
