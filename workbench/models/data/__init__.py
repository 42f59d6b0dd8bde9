"""Convert text, files, datasets and model inputs to batches, or sample text from the model."""
