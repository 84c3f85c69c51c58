"""Fit steering directions on training groups, and measure their effects on held-out groups."""
