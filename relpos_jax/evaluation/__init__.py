"""The length protocols. Each scores every token exactly once, at any batch size."""
