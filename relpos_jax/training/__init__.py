"""Training one run: the loop, the step and the monitor."""
