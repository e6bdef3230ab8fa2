"""Rotary position embedding (RoPE): the cos/sin table, for each type of RoPE scaling.

Frequencies are fixed at load, from max_model_len. transformers changes the dynamic and LongRoPE
frequencies as a sequence grows, which would make a cached key depend on the rest of the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from minivllm.protocol.errors import ConfigError

Frequencies = NDArray[np.float32]
Settings = dict[str, Any]  # the config's rope_parameters, plus max_position_embeddings
Scaled = tuple[Frequencies, float]  # the frequencies, and mscale: the factor on the cos/sin table


class Rotary(nn.Module):
    """A cos/sin table, shared by layers with equal RoPE settings. None means no rotation."""

    cos_sin: torch.Tensor  # [positions, rotary_dim]: the cosines, then the sines

    def __init__(self, device: torch.device, head_dim: int, settings: Settings | None) -> None:
        super().__init__()
        self.device = device
        self.head_dim = head_dim
        self.settings = settings
        if head_dim % 2:
            raise ConfigError(f"Attention kernels need an even head_dim, got {head_dim}.")
        self.frequencies(1)  # validate the RoPE settings before the weights load

    def set_max_length(self, length: int) -> None:
        frequencies, mscale = self.frequencies(length)
        angles = np.outer(np.arange(length, dtype=np.float32), frequencies.astype(np.float32))
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(mscale)
        self.cos_sin = torch.from_numpy(table).to(self.device)

    def frequencies(self, length: int) -> Scaled:
        settings = self.settings
        if settings is None:  # a model without RoPE gets frequency 0, so kernels need no branch
            return np.zeros(1, np.float32), 1
        kind = str(settings["rope_type"])
        if kind not in _SCALINGS:
            raise ConfigError(
                f"The rotary scaling {kind!r} is not supported. Supported: {', '.join(_SCALINGS)}."
            )
        try:
            share = 1 if kind == "proportional" else settings.get("partial_rotary_factor", 1)
            dim = int(self.head_dim * share)
            if dim % 2 or not 0 < dim <= self.head_dim:
                raise ValueError(
                    f"partial_rotary_factor rotates {dim} of {self.head_dim} dimensions"
                )
            settings = {"rope_theta": 10000} | settings
            with np.errstate(divide="raise", invalid="raise"):
                return _SCALINGS[kind](_plain(settings["rope_theta"], dim), settings, length)
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            shown = {k: v for k, v in settings.items() if not isinstance(v, list)}
            raise ConfigError(
                f"The rotary settings {shown} have a missing or invalid field: {error}. "
                "Fix config.json, or pass --hf-overrides."
            ) from error


class QueryScales(nn.Module):
    """Scales queries by 1 + beta * log(1 + position // period), to keep long contexts sharp."""

    table: torch.Tensor  # float32 [positions]

    def __init__(self, device: torch.device, beta: float, period: int) -> None:
        super().__init__()
        self.device = device
        self.beta = beta
        self.period = period

    def set_max_length(self, length: int) -> None:
        scales = 1 + self.beta * np.log1p(np.arange(length) // self.period)
        self.table = torch.from_numpy(scales.astype(np.float32)).to(self.device)


class QueryRotary(Rotary):
    """A table for queries alone, which also scales them. The whole head must rotate."""

    def __init__(self, keys: Rotary, scales: QueryScales) -> None:
        super().__init__(keys.device, keys.head_dim, keys.settings)
        self.scales = scales

    def set_max_length(self, length: int) -> None:
        super().set_max_length(length)
        self.scales.set_max_length(length)
        self.cos_sin *= self.scales.table[:, None]


def _plain(theta: float, dim: int) -> Frequencies:
    """Unscaled inverse frequencies. float32 matches training better than exact values would."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    return np.reciprocal(np.float32(_positive(theta)) ** exponents)


def _positive(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError(f"{number} is not a positive number")
    return number


def _dynamic(plain: Frequencies, s: Settings, length: int) -> Scaled:
    """Dynamic NTK scaling: past the trained context length, raise the base (rope_theta)."""
    dim, factor = 2 * len(plain), _positive(s["factor"])
    stretch = factor * max(length / s["max_position_embeddings"], 1) - (factor - 1)
    return _plain(s["rope_theta"] * stretch ** (dim / (dim - 2)), dim), 1


def _llama3(plain: Frequencies, s: Settings, length: int) -> Scaled:
    """Llama 3 scaling: lower the frequencies that rotate few times in the original context."""
    turns = plain * (s["original_max_position_embeddings"] / (2 * math.pi))
    low, high = s["low_freq_factor"], s["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return plain * (kept + (1 - kept) / _positive(s["factor"])), 1


def _yarn(plain: Frequencies, s: Settings, length: int) -> Scaled:
    """YaRN: like Llama 3 scaling, but ramps over the pair index and scales up attention scores."""
    factor, original = _stretch(s), s["original_max_position_embeddings"]
    first, last = (
        len(plain) * math.log(original / (2 * math.pi * turns), s["rope_theta"])
        for turns in (s.get("beta_fast") or 32, s.get("beta_slow") or 1)
    )
    if s.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    mscale = 1 + growth
    if s.get("mscale") and s.get("mscale_all_dim"):
        mscale = (1 + s["mscale"] * growth) / (1 + s["mscale_all_dim"] * growth)
    return plain * (1 - slowed + slowed / factor), _positive(s.get("attention_factor") or mscale)


def _longrope(plain: Frequencies, s: Settings, length: int) -> Scaled:
    """LongRoPE: a learned factor per pair, with one set each for short and long contexts."""
    original = s["original_max_position_embeddings"]
    short, long = (np.array(s[name], np.float32) for name in ("short_factor", "long_factor"))
    if not short.shape == long.shape == plain.shape or not np.all(np.minimum(short, long) > 0):
        raise ValueError(f"short_factor and long_factor need {len(plain)} positive numbers each")
    mscale = math.sqrt(1 + math.log(max(_stretch(s), 1), original))
    factors = long if length > original else short
    return plain / factors, _positive(s.get("attention_factor") or mscale)


def _proportional(plain: Frequencies, s: Settings, length: int) -> Scaled:
    """Pairs span the whole head, and only the first partial_rotary_factor of them rotate."""
    share = s.get("partial_rotary_factor", 1)
    if not 0 <= share <= 1:
        raise ValueError(f"partial_rotary_factor is {share}, and not between 0 and 1")
    rotates = np.arange(len(plain)) < int(share * len(plain))
    return plain * rotates / _positive(s.get("factor", 1)), 1


def _stretch(s: Settings) -> float:
    implied = s["max_position_embeddings"] / s["original_max_position_embeddings"]
    return _positive(implied if s.get("factor") is None else s["factor"])


_SCALINGS: dict[str, Callable[[Frequencies, Settings, int], Scaled]] = {
    "default": lambda plain, s, length: (plain, 1),
    "linear": lambda plain, s, length: (plain / _positive(s["factor"]), 1),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
