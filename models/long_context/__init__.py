"""The long-context methods, which trade exactness for speed or for length."""
