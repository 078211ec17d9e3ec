"""Ways to stretch RoPE over a longer context."""

import dataclasses
import math
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from relpos_jax import options
from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count, NonNegative, Positive, Share
from relpos_jax.schemes.sinusoids import Frequencies

ScalingType = Literal["linear", "dynamic", "yarn", "llama3", "longrope", "proportional"]

_LENGTH = "original_max_position_embeddings"

# For each type, the options that it needs, and those that it may also have.
_OPTIONS = {
    "linear": ((), ()),
    "dynamic": ((_LENGTH,), ()),
    "yarn": ((_LENGTH,), ("beta_fast", "beta_slow", "attention_factor", "truncate", "mscale", "mscale_all_dim")),
    "llama3": ((_LENGTH, "low_freq_factor", "high_freq_factor"), ()),
    "longrope": ((_LENGTH, "short_factor", "long_factor"), ("attention_factor",)),
    "proportional": ((), ("partial_rotary_factor",)),
}


@dataclasses.dataclass(frozen=True)
class Scaling(Checked):
    """Stretches RoPE over `factor` times the original length. The keys and formulas are Hugging Face's.

    A mapping with these keys stands for it, and may say `rope_type` for `type`. In a run's settings, its key
    `replaces` names the type that the weights were trained with, if that is another.
    """

    type: ScalingType
    factor: Positive
    original_max_position_embeddings: Count | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    truncate: bool = True
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None
    partial_rotary_factor: Share = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        needed, allowed = _OPTIONS[self.type]
        for field in dataclasses.fields(self)[2:]:
            is_given = getattr(self, field.name) != field.default
            if field.name in needed and not is_given:
                meaning = ", the length that was trained on" if field.name == _LENGTH else ""
                raise RelposError(f"{self.type} scaling needs {field.name}{meaning}.")
            if is_given and field.name not in needed + allowed:
                raise RelposError(f"{field.name} belongs to another type, and {self.type} scaling would ignore it.")
        if self.beta_fast < self.beta_slow:
            raise RelposError(f"beta_fast ({self.beta_fast}) must be at least beta_slow ({self.beta_slow}).")
        if self.low_freq_factor and self.high_freq_factor and self.high_freq_factor < self.low_freq_factor:
            raise RelposError("high_freq_factor must be at least low_freq_factor.")

    @classmethod
    def from_plain(cls, value: object, path: str) -> Self:
        given = options.convert(value, dict, path)
        options.convert(given.pop("replaces", None), ScalingType | None, f"{path}.replaces")
        if "rope_type" in given and given.setdefault("type", given["rope_type"]) != given.pop("rope_type"):
            raise RelposError(f"{path} has both a type and another rope_type.")
        return options.build(cls, ({"factor": 1.0} if given.get("type") == "proportional" else {}) | given, path)

    @property
    def follows_the_length(self) -> bool:
        return self.type in ("dynamic", "longrope")

    def unscaled(self, keys: int) -> float:
        """Returns the length of plain RoPE whose angles are those that this scaling gives to `keys`."""
        if self.follows_the_length:
            return min(keys, self.original_max_position_embeddings or keys)
        return keys / self.factor

    def stretch(self, f: Frequencies, base: float, length: int | Array) -> tuple[Frequencies, float]:
        """Returns the scaled frequencies, and the gain on q and k, where a query sees up to `length` keys."""
        original = self.original_max_position_embeddings
        if original is None:  # Linear is by Chen et al. (2023). Proportional also stops the slowest pairs (p-RoPE).
            return f / self.factor * (np.arange(len(f)) < int(self.partial_rotary_factor * len(f))), 1.0
        length = length if isinstance(length, int) else length[..., None]
        if self.type == "dynamic":
            return self._dynamic_ntk(f, length / original), 1.0
        if self.type == "yarn":
            return self._yarn(f, base, original)
        if self.type == "llama3":
            return self._llama3(f, original), 1.0
        return self._longrope(f, original, length)

    def _dynamic_ntk(self, f: Frequencies, times_as_long: float | Array) -> Frequencies:
        """Raises the base until the slowest pair is this much slower. The fastest stays."""
        slower = self.factor * (times_as_long - 1) * (times_as_long > 1) + 1
        return f / slower ** np.linspace(0, 1, len(f))

    def _yarn(self, f: Frequencies, base: float, original: int) -> tuple[Frequencies, float]:
        """Peng et al. (2023). Pairs that turn fewer than `beta_slow` times over the original length are slowed,
        those that turn more than `beta_fast` times are kept, and the rest are blended."""

        def pair_that_turns(times: float) -> float:
            return len(f) * math.log(original / (2 * math.pi * times)) / math.log(base)

        def gain(weight: float) -> float:
            return 0.1 * weight * math.log(max(self.factor, 1)) + 1

        low, high = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(f) - 1)
        slowed = np.clip((np.arange(len(f)) - low) / ((high - low) or 1e-3), 0, 1)

        default_gain = gain(1)
        if self.mscale and self.mscale_all_dim:
            default_gain = gain(self.mscale) / gain(self.mscale_all_dim)
        return self._blend(f, slowed), self.attention_factor or default_gain

    def _llama3(self, f: Frequencies, original: int) -> Frequencies:
        """This is YaRN, with a blend that is linear in the number of turns."""
        turns = original * f / (2 * math.pi)
        slowed = np.interp(turns, np.array([self.low_freq_factor, self.high_freq_factor]), [1, 0])
        return self._blend(f, np.asarray(slowed))

    def _longrope(self, f: Frequencies, original: int, length: int | Array) -> tuple[Frequencies, float]:
        """Ding et al. (2024). Each pair has a divisor within the original length, and another past it."""
        if {np.size(self.short_factor or ()), np.size(self.long_factor or ())} != {len(f)}:
            raise RelposError(f"short_factor and long_factor need {len(f)} numbers each, one for each rotated pair.")
        where = np.where if isinstance(length, int) else jnp.where
        divisors = where(length > original, np.array(self.long_factor), np.array(self.short_factor))
        default_gain = math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(max(original, 2)))
        return f / divisors, self.attention_factor or default_gain

    def _blend(self, f: Frequencies, slowed: Frequencies) -> Frequencies:
        return f * (1 - slowed) + f / self.factor * slowed
