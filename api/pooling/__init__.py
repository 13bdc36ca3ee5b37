"""The routes that give numbers in place of text: embeddings, classes, scores and rankings."""
