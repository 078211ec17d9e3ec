"""Checks users' schemes against the laws, and says what a failure means for a study's numbers."""

from collections.abc import Iterator, Sequence

from relpos_jax.model.laws import DependsOnSegments, NotCausal, check_scheme
from relpos_jax.schemes.base import Scheme, is_built_in
from relpos_jax.study.plan import Variant


def check_users_schemes(variants: Sequence[Variant]) -> Iterator[str]:
    """A warning for each that fails. An absolute scheme makes no claim to the segmentation law."""
    models = [variant.config.eval_model for variant in variants]
    distinct = dict.fromkeys((each, model.num_heads, model.head_size) for model in models for each in model.schemes)
    for scheme, num_heads, head_dim in distinct:
        if not is_built_in(scheme) and (warning := _check(scheme, num_heads, head_dim)):
            yield warning


def _check(scheme: Scheme, num_heads: int, head_dim: int) -> str | None:
    try:
        check_scheme(scheme, num_heads=num_heads, head_dim=head_dim)
    except NotCausal as failure:
        return f"{failure} So {scheme.kind} can see the tokens that it predicts, and none of its scores can be trusted."
    except DependsOnSegments as failure:
        if scheme.is_relative():
            return (
                f"{failure} So the scores of {scheme.kind} under `memory` depend on eval.segment_length, and a token's "
                "loss under any protocol may depend on how long its chunk is."
            )
    except Exception as error:  # The scheme may still suit the study's own sizes.
        return f"The scheme {scheme.kind} could not be checked against the laws: {error}"
    return None
