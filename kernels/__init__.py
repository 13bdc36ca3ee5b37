"""One small set of operations (`backend.py`), with a plain torch reference and native versions behind it."""
