"""The workloads that every engine runs: greedy, EOS ignored, on random token ids."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Job:
    """One run. A prefix is sent first, alone, for one token; then all requests go at once."""

    prefix: list[int]
    suffixes: list[list[int]]  # a request's prompt is the prefix and its suffix
    output_len: int
    times_prefix: bool = True  # if not, the engine has been given `priming` just before

    @property
    def priming(self) -> Job:
        return Job([], [self.prefix], 1)

    @property
    def rounds(self) -> list[tuple[list[list[int]], int]]:
        """The prompts and the output length of each call to an engine that caches prefixes."""
        main = [self.prefix + suffix for suffix in self.suffixes], self.output_len
        return [([self.prefix], 1), main] if self.prefix and self.times_prefix else [main]

    @property
    def output_lens(self) -> list[int]:
        return [length for prompts, length in self.rounds for _ in prompts]


@dataclass(frozen=True)
class Workload:
    requests: int
    input_len: int  # beyond the prefix
    output_len: int
    prefix_len: int = 0
    times_prefix: bool = True

    @property
    def rated_tokens(self) -> int:
        """What the rate counts: output tokens, or input tokens where there is only a prefill."""
        return self.requests * (self.input_len if self.output_len == 1 else self.output_len)

    @property
    def warm_up(self) -> Workload:
        """The same shapes of step, with fewer of them."""
        return replace(self, output_len=min(self.output_len, 16))

    @property
    def short_warm_up(self) -> Workload:
        """As many requests, with a sixteenth of the prompt."""
        lengths = -(-self.input_len // 16), min(self.output_len, 4), self.prefix_len // 16
        return Workload(self.requests, *lengths, self.times_prefix)

    def fresh_job(self, vocab_size: int) -> Job:
        """New ids each time, so that no engine finds an earlier run in its cache."""
        ids = range(vocab_size // 100, vocab_size * 9 // 10)  # special tokens sit at either end
        suffixes = [random.choices(ids, k=self.input_len) for _ in range(self.requests)]
        prefix = random.choices(ids, k=self.prefix_len)
        return Job(prefix, suffixes, self.output_len, self.times_prefix)


WORKLOADS = {
    "single": Workload(requests=1, input_len=32, output_len=128),
    "prefill": Workload(requests=1, input_len=2048, output_len=1),
    "batch": Workload(requests=32, input_len=128, output_len=128),
    "users": Workload(requests=16, input_len=128, output_len=64),
    "shared": Workload(requests=16, input_len=32, output_len=64, prefix_len=1024),
    "long": Workload(requests=1, input_len=8000, output_len=1),
    "deep": Workload(requests=1, input_len=1, output_len=64, prefix_len=8000, times_prefix=False),
}
LONG_WORKLOADS = ("long", "deep")  # they take minutes, so they run only if they are named
