"""Users' own models. One needs only `init_memory` and `__call__`, and `Adapter` gives it the rest of `Transformer`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import PyTree

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens, Variables, check_array
from relpos_jax.errors import RelposError, unknown
from relpos_jax.model.config import TRANSFORMER, ModelConfig
from relpos_jax.model.input_checks import check_tokens
from relpos_jax.model.loss import Readout, TokenLosses
from relpos_jax.model.transformer import Transformer

M = TypeVar("M", bound=nn.Module)

_classes: dict[str, Any] = {TRANSFORMER: Transformer}


def register_model(kind: str) -> Callable[[type[M]], type[M]]:
    """Returns a class decorator that makes a Flax module known to `model.architecture` as `kind`.

    The module is built from a `ModelConfig`, and has `init_memory` and `__call__` as `Transformer` does.
    """
    kind = options.convert(kind, str, "The kind in @register_model(kind)")

    def register(cls: type[M]) -> type[M]:
        is_a_module = isinstance(cls, type) and issubclass(cls, nn.Module)
        if not (is_a_module and "config" in cls.__dataclass_fields__ and hasattr(cls, "init_memory")):
            raise RelposError(f"The model {kind!r} must be a Flax module with a field `config` and `init_memory`.")
        options.check_name_is_free(kind, _classes.get(kind), cls)
        _classes[kind] = cls
        return cls

    return register


def build(config: ModelConfig) -> Any:
    """Builds the class that `config.architecture` names, with no adapter."""
    if config.architecture not in _classes:
        advice = "For a model of your own, import its module first, or name that in the setting `imports`."
        raise RelposError(f"{unknown('architecture', config.architecture, _classes)} {advice}")
    return _classes[config.architecture](config=config)


class Adapter(nn.Module):
    """Wraps a model, and keeps the names of its parameters. Its loss holds all of a segment's logits."""

    own: Any

    @property
    def config(self) -> ModelConfig:
        return self.own.config

    def setup(self) -> None:
        nn.share_scope(self, self.own)

    def __call__(
        self,
        tokens: Tokens,
        memory: PyTree = None,
        document_ids: Tokens | None = None,
        token_mask: TokenMask | None = None,
        deterministic: bool = True,
    ) -> tuple[Logits, PyTree]:
        memory = self.own.init_memory(len(tokens)) if memory is None else memory
        given = {"document_ids": document_ids, "token_mask": token_mask, "deterministic": deterministic}
        result = self.own(tokens, memory, **given)
        name, (batch, length) = type(self.own).__name__, tokens.shape
        if not (isinstance(result, tuple) and len(result) == 2):
            raise RelposError(f"{name} must return the logits and the next memory.")
        logits, memory = result
        check_array(
            f"The logits of {name}",
            logits,
            "floating-point",
            batch=batch,
            length=length,
            vocab_size=self.config.vocab_size,
        )
        return logits.astype(jnp.float32), memory

    def forward(self, *arguments: Any, **options: Any) -> tuple[Readout, PyTree]:
        logits, memory = self(*arguments, **options)
        return Readout(logits, None, None), memory

    def token_losses(
        self, tokens: Tokens, targets: Tokens, *arguments: Any, **options: Any
    ) -> tuple[TokenLosses, PyTree]:
        readout, memory = self.forward(tokens, *arguments, **options)
        return readout.losses(targets), memory

    @nn.nowrap
    def init_memory(self, batch_size: int) -> PyTree:
        return self.own.init_memory(batch_size)

    @nn.nowrap
    def init_stream(self, batch_size: int, longest_segment: int) -> PyTree:
        return self.own.init_memory(batch_size)

    @nn.nowrap
    def for_segments(self, variables: Variables, length: int) -> Callable[..., tuple[Any, Any]]:
        return functools.partial(self.apply, variables)

    @nn.nowrap
    def check_inputs(
        self, tokens: Tokens, memory: PyTree, document_ids: Tokens | None, token_mask: TokenMask | None
    ) -> None:
        check_tokens(self.config, tokens, document_ids, token_mask)


LanguageModel = Transformer | Adapter


def adapted(model: Any) -> LanguageModel:
    """A subclass of `Transformer` is adapted too, so that its own `__call__` is what runs."""
    return model if type(model) in (Transformer, Adapter) else Adapter(model)


def language_model(config: ModelConfig) -> LanguageModel:
    return adapted(build(config))
