"""Relative position encodings for JAX and Flax. What is exported here is the stable interface.

The core stands alone: the lab's names are imported only when they are first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from relpos_jax.attention.call import attend
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.operands import FarPairs
from relpos_jax.attention.reference import Scores
from relpos_jax.attention.rewrite import Strip
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import register_model
from relpos_jax.model.attention import RelativeAttention
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.generate import generate
from relpos_jax.model.invariants import check_scheme
from relpos_jax.model.memory import Memory
from relpos_jax.model.segments import scan_segments
from relpos_jax.model.state import Cache
from relpos_jax.model.transformer import Transformer
from relpos_jax.schemes.alibi import ALiBi
from relpos_jax.schemes.base import Scheme, make_scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.cope import CoPE
from relpos_jax.schemes.deberta import DeBERTa
from relpos_jax.schemes.fire import FIRE
from relpos_jax.schemes.fox import ForgettingTransformer
from relpos_jax.schemes.kerple import KERPLE
from relpos_jax.schemes.learned import Learned
from relpos_jax.schemes.none import NoPositions
from relpos_jax.schemes.randomized import RandomizedPositions
from relpos_jax.schemes.rerope import ReRoPE
from relpos_jax.schemes.rope import RoPE
from relpos_jax.schemes.sandwich import Sandwich
from relpos_jax.schemes.shaw import Shaw
from relpos_jax.schemes.sinusoidal import Sinusoidal
from relpos_jax.schemes.t5 import T5
from relpos_jax.schemes.xl import TransformerXL
from relpos_jax.schemes.xpos import XPos

if TYPE_CHECKING:
    from relpos_jax.data.tasks import register_task
    from relpos_jax.lab import (
        evaluate,
        export,
        lm_eval_model,
        load_pretrained,
        load_run,
        run_study,
        token_losses,
        train,
    )
    from relpos_jax.optimizers import register_optimizer

__all__ = [
    "FIRE",
    "KERPLE",
    "T5",
    "ALiBi",
    "Cache",
    "CoPE",
    "Context",
    "DeBERTa",
    "FarPairs",
    "ForgettingTransformer",
    "KeyBias",
    "Learned",
    "Memory",
    "ModelConfig",
    "NoPositions",
    "OffsetTerms",
    "RandomizedPositions",
    "ReRoPE",
    "RelativeAttention",
    "RelposError",
    "RoPE",
    "Sandwich",
    "Scheme",
    "Scores",
    "Shaw",
    "Sinusoidal",
    "Strip",
    "Transformer",
    "TransformerXL",
    "XPos",
    "attend",
    "check_scheme",
    "evaluate",
    "export",
    "generate",
    "lm_eval_model",
    "load_pretrained",
    "load_run",
    "make_scheme",
    "register_model",
    "register_optimizer",
    "register_scheme",
    "register_task",
    "run_study",
    "scan_segments",
    "token_losses",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"relpos_jax has no attribute {name!r}.")
    module = {"register_task": "data.tasks", "register_optimizer": "optimizers"}.get(name, "lab")
    return getattr(importlib.import_module(f"relpos_jax.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
