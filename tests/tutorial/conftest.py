from transformer_spec.spec.hooks import impl  # noqa: F401
