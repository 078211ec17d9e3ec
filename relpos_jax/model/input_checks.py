"""Refuses tokens that do not fit a model, with a message that names the cause."""

import numpy as np

from relpos_jax.arrays import TokenMask, Tokens, check_array, is_readable
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig


def check_tokens(
    config: ModelConfig, tokens: Tokens, document_ids: Tokens | None, token_mask: TokenMask | None
) -> None:
    check_array("tokens", tokens, "integer", batch=None, length=None)
    batch, length = tokens.shape
    if batch == 0 or length == 0:
        raise RelposError(f"tokens is empty: its shape is {list(tokens.shape)}.")
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, length=length)
        if isinstance(document_ids, np.ndarray) and (document_ids != document_ids.astype(np.int32)).any():
            raise RelposError("document_ids must fit in int32.")
    if token_mask is not None:
        check_array("token_mask", token_mask, "boolean", batch=batch, length=length)
    if is_readable(tokens) and is_readable(token_mask):
        ids = np.asarray(tokens)
        check_ids(config, ids if token_mask is None else ids[np.asarray(token_mask)])


def check_ids(config: ModelConfig, ids: np.ndarray) -> None:
    wrong = ids[(ids < 0) | (ids >= config.vocab_size)]
    if wrong.size:
        raise RelposError(f"tokens holds the id {wrong[0]}, but vocab_size is {config.vocab_size}.")
