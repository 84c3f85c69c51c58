"""Measure the paper's quantities, and evaluate its claims against them."""
