"""Datasets, training, selection, quantization and deployment."""
