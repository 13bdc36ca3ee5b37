"""Settings. `engine.py` is plain dataclasses, for every layer; `settings.py` adds validation and YAML."""
