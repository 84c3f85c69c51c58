"""The statistics of an audit: pure functions of its outputs."""
