"""`relpos bench` checks and times the backends on the device at hand."""
