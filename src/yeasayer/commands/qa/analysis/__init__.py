"""Evaluate predictors of whether a model's open-ended answers are correct."""
