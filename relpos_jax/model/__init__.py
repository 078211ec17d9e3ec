"""The attention layer, the Transformer, and its memory."""
