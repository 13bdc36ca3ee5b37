"""The draft models and heads of speculative decoding, which propose a target model's next tokens."""
