"""The pooling routes, which return numbers in place of text: embeddings, classes, scores and rankings."""
