"""Position schemes, one to a file. Each registers itself when the package imports it."""
