"""The scheduler's side of the long-context methods: Blend, and the saved queries of sparse attention."""
