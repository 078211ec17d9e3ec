"""lm-evaluation-harness. Nothing outside this folder imports it."""
