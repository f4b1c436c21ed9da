"""The mask refiner and the IoU estimator: networks that read probabilities and nothing else."""
