from transformer_spec.spec.hooks import *  # noqa: F403
