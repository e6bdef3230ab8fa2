"""ImageLoader: reads and processes a prompt's images, and expands their placeholder tokens."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from minivllm.config import ModelConfig
from minivllm.engine.media import processors
from minivllm.engine.media.chat import LowDetail
from minivllm.engine.media.decode import decode, open_image
from minivllm.engine.media.memory import bytes_to_open, bytes_to_process, bytes_to_read
from minivllm.engine.media.processors import ProcessedImage
from minivllm.engine.media.sources import Charge, fetch, is_remote, read_local
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.media import MediaItem

Placed = tuple[list[int], list[MediaItem]]


class ImageLoader:
    """Fetches, decodes and caches images. Thread-safe."""

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        self._config = config.multimodal_config
        kind = getattr(processors, str(config.multimodal_config.image_processor))
        self.processor = kind(config, tokenizer)
        try:
            self.processor.check_options(self._config.processor_kwargs)
        except RequestError as error:
            raise ConfigError(f"--mm-processor-kwargs is wrong. {error}") from None
        # An LRU cache holds images by file hash and options, as each chat turn resends them.
        self._cache: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(4)  # few threads run: an image may take hundreds of MB

    async def place(
        self,
        token_ids: list[int],
        sources: Sequence[Any],
        options: Any,
        room: int,
        charge: Charge,
        user: str = "",
    ) -> Placed:
        """The prompt with its image placeholders expanded, and the images' MediaItems.

        Images are processed one at a time, and processing stops once they exceed `room` tokens.
        Each `user` has separate entries in the processor cache and in the encoder cache.
        """
        self.processor.check_options(options)
        defaults = self._config.processor_kwargs
        if "size" in options:  # the default min_pixels and max_pixels would override `size`
            defaults = {k: v for k, v in defaults.items() if not k.endswith("_pixels")}
        options = defaults | options
        placed, items, done = [], [], 0
        positions = self._placeholder_positions(token_ids, len(sources))
        for number, (position, source) in enumerate(zip(positions, sources, strict=True), start=1):
            image = await self._read(number, source, options, charge, user)
            charge(2 * image.num_bytes)  # the front end and the engine core each hold the image
            placed += token_ids[done:position]
            items += [
                replace(item, start=item.start + len(placed), digest=item.digest + user.encode())
                for item in image.items
            ]
            placed += image.token_ids
            done = position + 1
            if len(placed) - items[0].start > room:
                raise RequestError(
                    f"This model's maximum context length is {room} tokens, and the images take "
                    "more. Send fewer, shrink them with mm_processor_kwargs, or raise "
                    "--max-model-len.",
                    "prompt",
                )
        return placed + token_ids[done:], items

    def place_now(self, token_ids: list[int], sources: Any, options: Any, room: int) -> Placed:
        """Blocking `place`. It uses a thread, as the caller's may run a loop, as in a notebook."""
        sources = sources if isinstance(sources, list | tuple) else [sources]
        placing = self.place(token_ids, sources, options, room, lambda size: None)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, placing).result()

    def clear_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    def _placeholder_positions(self, token_ids: list[int], count: int) -> list[int]:
        if count > self._config.max_images:
            raise RequestError(
                f"The prompt has {count} images, and the limit is {self._config.max_images}. "
                "Send fewer, or raise --limit-mm-per-prompt.",
                "prompt",
            )
        positions = [i for i, token in enumerate(token_ids) if token == self.processor.token_id]
        if len(positions) != count:
            raise RequestError(
                f"The prompt has {self.processor.token} {len(positions)} times, for {count} "
                "images. It must stand once for each, and nowhere else.",
                "prompt",
            )
        return positions

    async def _read(
        self, number: int, source: Any, options: dict[str, Any], charge: Charge, user: str
    ) -> ProcessedImage:
        if isinstance(source, LowDetail):
            source, options = source.source, options | self.processor.low_detail
        try:
            if is_remote(source):
                source = await fetch(source, self._config, charge)
            job = self._threads.submit(self._process, source, options, charge, user)
            try:
                return await asyncio.wrap_future(job)
            except asyncio.CancelledError:
                # A running thread cannot be cancelled. Wait for it, so its memory stays charged.
                if not job.cancel():
                    await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)
                raise
        except RequestError as error:
            if error.param:  # the error is about a request field, not about the image
                raise
            raise RequestError(f"Image {number} {error}", "prompt") from None

    def _process(
        self, source: Any, options: dict[str, Any], charge: Charge, user: str
    ) -> ProcessedImage:
        if isinstance(source, str | Path):
            with _borrowing(charge, bytes_to_read(source, self._config)):
                source = read_local(source, self._config)
        if not isinstance(source, bytes):
            return self.processor.process(decode(source, self._config), options)
        key = hashlib.sha256(source).digest() + ascii((options, user)).encode()
        if (image := self._cache.get(key)) is None:
            with _borrowing(charge, bytes_to_open(source)):
                peak = bytes_to_process(open_image(source, self._config), self.processor, options)
                with _borrowing(charge, peak):
                    image = self.processor.process(decode(source, self._config), options)
        with self._lock:
            self._cache[key] = image
            self._cache.move_to_end(key)
            size = sum(each.num_bytes for each in self._cache.values())
            while size > self._config.processor_cache_bytes:
                size -= self._cache.popitem(last=False)[1].num_bytes
        return image


@contextlib.contextmanager
def _borrowing(charge: Charge, num_bytes: int) -> Iterator[None]:
    charge(num_bytes)
    try:
        yield
    finally:
        charge(-num_bytes)
