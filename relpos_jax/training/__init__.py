"""One run: its config, its folder, the training loop, and its evaluation."""
