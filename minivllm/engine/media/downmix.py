"""Downmix: from several channels to mono, without letting channels in opposite phase cancel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Unrelated audio channels stay below this correlation over a second, and keep their polarity.
_MIN_CORRELATION = 0.2


class Downmix:
    """Averages the channels, after inverting those that are the negative of an earlier one.

    A miswired cable or microphone inverts a channel, and the plain average of such a pair is
    silence. Polarity is judged for each block of about a second, since it can change within a
    recording, and is kept from the previous block where the channels are unrelated or silent.
    """

    def __init__(self, num_channels: int) -> None:
        self._signs = np.ones(num_channels, np.float32)

    def __call__(self, block: NDArray[Any]) -> NDArray[np.float32]:
        """[samples, channels] to [samples]. Uses einsum, which wakes no BLAS threads."""
        channels = np.ascontiguousarray(block.T, np.float32)
        centered = channels - channels.mean(1, keepdims=True)
        covariance = np.einsum("it,jt->ij", centered, centered)
        norms = np.sqrt(covariance.diagonal()) + 1e-12
        correlation = covariance / norms / norms[:, None]
        for channel in range(1, len(channels)):
            earlier = correlation[channel, :channel]
            closest = np.abs(earlier).argmax()
            if abs(earlier[closest]) > _MIN_CORRELATION:
                self._signs[channel] = self._signs[closest] * np.sign(earlier[closest])
        return np.einsum("i,it->t", self._signs / len(channels), channels)
