"""Relative position encodings for JAX and Flax. What is exported here is the stable interface."""

from relpos_jax.attention.reference import Scores
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.lab import evaluate, load_pretrained, load_run, run_study, train
from relpos_jax.model.attention import RelativeAttention
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.laws import check_scheme
from relpos_jax.model.sampling import generate
from relpos_jax.model.segments import scan_segments
from relpos_jax.model.state import Cache, Memory
from relpos_jax.model.transformer import Transformer
from relpos_jax.schemes.alibi import ALiBi
from relpos_jax.schemes.base import Context, Scheme, make_scheme, register_scheme
from relpos_jax.schemes.learned import Learned
from relpos_jax.schemes.none import NoPositions
from relpos_jax.schemes.rope import RoPE
from relpos_jax.schemes.shaw import Shaw
from relpos_jax.schemes.sinusoidal import Sinusoidal
from relpos_jax.schemes.t5 import T5
from relpos_jax.schemes.xl import TransformerXL

__all__ = [
    "T5",
    "ALiBi",
    "Cache",
    "Context",
    "Learned",
    "Memory",
    "ModelConfig",
    "NoPositions",
    "OffsetTerms",
    "RelativeAttention",
    "RelposError",
    "RoPE",
    "Scheme",
    "Scores",
    "Shaw",
    "Sinusoidal",
    "Transformer",
    "TransformerXL",
    "check_scheme",
    "evaluate",
    "generate",
    "load_pretrained",
    "load_run",
    "make_scheme",
    "register_scheme",
    "run_study",
    "scan_segments",
    "train",
]
