"""Renderer: turns text and conversations into token ids, the same way for every entry point."""

from __future__ import annotations

import inspect
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minivllm.config import ModelConfig
from minivllm.config.reasoning import Markers, reasoning_markers
from minivllm.engine.text.chat.messages import read_message
from minivllm.engine.text.chat.template import ChatTemplate
from minivllm.engine.text.chat.tools import read_tools
from minivllm.engine.text.tokenizer import Vocabulary, get_tokenizer
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.inputs import TokensPrompt

if TYPE_CHECKING:
    from minivllm.engine.media.images import ImageLoader
    from minivllm.engine.text.parsing.dialect import Dialect

# Tokenizing a text of this many characters takes about a millisecond, so it releases the GIL.
LONG_TEXT = 2048
_SLICE = 2**16  # characters that `trim` tokenizes at a time
_TOKENS_PER_CUT = 64  # upper bound on the extra tokens that splitting a text can add
_MAX_TEMPLATES = 16  # the dialect cache is bounded, as requests may bring their own chat templates


class Renderer:
    """Synchronous and thread-safe. Bad input raises RequestError."""

    def __init__(self, config: ModelConfig) -> None:
        self.tokenizer: Any = None  # the tokenizer comes from transformers
        self.vocabulary: Vocabulary | None = None
        self.images: ImageLoader | None = None  # a text-only model has no image loader
        self._num_ids = config.get_vocab_size()
        self._probed = lru_cache(_MAX_TEMPLATES)(self._probe)
        if config.skip_tokenizer_init:
            return
        self.tokenizer = get_tokenizer(
            config.tokenizer,
            trust_remote_code=config.trust_remote_code,
            revision=config.tokenizer_revision,
            download_dir=config.source.download_dir,
            runner_type="pooling" if config.pooling else "generate",
        )
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ConfigError(
                f"minivllm needs a tokenizer with a tokenizer.json, and {config.tokenizer} has a "
                f"{type(self.tokenizer).__name__}. Name a converted one with --tokenizer."
            )
        self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer)
        self._num_ids = max(self._num_ids, self.vocabulary.size)
        if config.multimodal_config.max_images:
            from minivllm.engine.media.images import ImageLoader

            self.images = ImageLoader(config, self.vocabulary.backend)
            # Prefer the processor's chat template, since the tokenizer's lacks image support.
            if own := (config.checkpoint.read_json("chat_template.json") or {}).get(
                "chat_template"
            ):
                self.tokenizer.chat_template = own

    def render_chat(
        self, messages: Sequence[Any], *, add_special_tokens: bool = False, **options: Any
    ) -> TokensPrompt:
        """Render and tokenize. By default only the template adds special tokens, such as BOS."""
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
        """Fit the conversation to the chat template and render it. No message is left out.

        The sources of the messages' images are added to `images`. If it is None, images are
        rejected.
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
        tools, deferred = read_tools(tools or ())
        conversation = [
            read_message(message, f"messages[{i}]", images, deferred)
            for i, message in enumerate(messages)
        ]
        template = self._probed(self._pick_template(chat_template, bool(tools)))
        inputs = {
            "tools": tools or None,
            "documents": documents or None,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **self._template_variables(chat_template_kwargs),
        }
        return template.render(conversation, tool_call_parser, inputs)

    def dialect(self, chat_template: str | None, has_tools: bool = False) -> Dialect:
        """What the template supports. Some models have a second template for chats with tools."""
        return self._probed(self._pick_template(chat_template, has_tools)).dialect

    def thinking_variables(
        self, chat_template: str | None, has_tools: bool, effort: str | None, is_on: bool | None
    ) -> dict[str, Any]:
        """The template's own variables for a request's reasoning_effort and enable_thinking."""
        template = self._probed(self._pick_template(chat_template, has_tools))
        return template.thinking.variables(effort, is_on)

    def reasoning_markers(
        self, parser: str | None, chat_template: str | None, has_tools: bool = False
    ) -> Markers | None:
        """The reasoning markers of `parser` if one is named, and otherwise the template's."""
        found = self.dialect(chat_template, has_tools).reasoning_markers
        return reasoning_markers(parser) if parser and parser != "hf" else found

    def encode(
        self, text: str, *, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        backend = self._need_vocabulary(f"Text in {param}", param).backend
        check_text(text, param)
        # tokenizer.json, or a user's call of the tokenizer, may have left truncation or padding on.
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        if len(text) < LONG_TEXT:
            return backend.encode(text, add_special_tokens=add_special_tokens).ids
        # Unlike `encode`, the batch call releases the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def trim(
        self, text: str, max_tokens: int, keeps_end: bool, param: str = "prompt"
    ) -> tuple[str, int]:
        """Cut a huge text down to a part that still has more than `max_tokens` tokens.

        Tokenizing takes hundreds of bytes per character, so tokens are counted slice by slice.
        Returns the part and a lower bound on its tokens, or the whole text and 0.
        """
        count = 0
        for done in range(_SLICE, len(text), _SLICE):
            start = len(text) - done if keeps_end else done - _SLICE
            ids = self.encode(text[start : start + _SLICE], add_special_tokens=False, param=param)
            count += len(ids) - _TOKENS_PER_CUT
            if count > max_tokens:
                return text[start:] if keeps_end else text[:done], count
        return text, 0

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        backend = self._need_vocabulary("Decoding", "tokens").backend
        checked = check_token_ids(token_ids, self._num_ids, "tokens")
        if len(checked) < LONG_TEXT:
            return backend.decode(checked, skip_special_tokens)
        return backend.decode_batch([checked], skip_special_tokens)[0]

    def has_added_bos(self, text: str, token_ids: Sequence[int]) -> bool:
        """Whether the text's tokens start with a BOS that the tokenizer put there."""
        if self.vocabulary is None or token_ids[0] != self.tokenizer.bos_token_id:
            return False
        is_written = text.startswith(self.tokenizer.bos_token)
        return not is_written or list(token_ids[1:2]) == [token_ids[0]]

    def token_bytes(self, token_id: int) -> bytes:
        """The token's raw bytes, even if it holds only part of a UTF-8 character."""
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

    def _probe(self, template: str) -> ChatTemplate:
        processor = self.images.processor if self.images else None
        return ChatTemplate(template, self.tokenizer, processor)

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
        # Reserved names would become arguments of apply_chat_template, not template variables.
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
    if not (isinstance(template, str) and ("{{" in template or "{%" in template)):
        try:
            template = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"--chat-template is neither a Jinja template nor a UTF-8 file: {error}."
            ) from error
    if fault := jinja_fault(template):  # so that a mistake fails at start-up, not in every chat
        raise ConfigError(f"The chat template is not valid Jinja. Fix {fault}")
    return template


def jinja_fault(template: str) -> str | None:
    """Where and why the template does not compile, or None if it does."""
    import jinja2

    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # Jinja lacks this tag
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).compile(plain, raw=True)
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    return None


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


def check_cache_salt(salt: Any) -> str | None:
    if salt is not None and not check_text(salt, "cache_salt"):
        raise RequestError("cache_salt must not be empty. Or leave it out.", "cache_salt")
    return salt


def check_token_ids(token_ids: Any, num_ids: int, param: str) -> list[int]:
    """Validate token ids from a list, array or tensor, and return a new list of plain ints."""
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
