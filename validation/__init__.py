"""Run the analysis on simulated data, and check its intervals, tests and diagnoses."""
