"""Metrics, corruptions, datasets, evaluation and tuning."""
