"""One run: its settings as a typed config, its folder and checkpoints, and the processes that share it."""
