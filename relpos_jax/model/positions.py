"""Where each token stands in its document, and how long that document is."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

DocumentIds = Int[Array, "B S"] | None


def places_in_documents(is_real: Bool[Array, "B S"], document_ids: DocumentIds) -> Int[Array, "B S"]:
    """Counts from each document's first real token. Padding before that is negative, and later padding counts."""
    index = jnp.arange(is_real.shape[1], dtype=jnp.int32)
    return index + _greatest_in_each_document(-jnp.where(is_real, index, len(index)), document_ids)


def text_lengths(
    positions: Int[Array, "B S *axes"], is_real: Bool[Array, "B S"], document_ids: DocumentIds
) -> Int[Array, "B S"]:
    """Gives each token the length of its document, which is one more than the greatest position in it."""
    furthest = positions.reshape(*is_real.shape, -1).max(-1)
    return _greatest_in_each_document(jnp.where(is_real, furthest, 0), document_ids) + 1


def document_numbers(document_ids: Int[Array, "B S"]) -> Int[Array, "B S"]:
    """Numbers each row's documents from 0."""
    return jnp.cumsum(jnp.diff(document_ids, axis=1, prepend=document_ids[:, :1]) != 0, axis=1)


def _greatest_in_each_document(x: Int[Array, "B S"], document_ids: DocumentIds) -> Int[Array, "B S"]:
    own = jnp.arange(len(x))[:, None], jnp.zeros_like(x) if document_ids is None else document_numbers(document_ids)
    return jnp.full_like(x, jnp.iinfo(x.dtype).min).at[own].max(x)[own]
