"""Whatever depends on the platform, or on the internals of JAX or optax."""
