"""Backends that run requests and return their outputs."""
