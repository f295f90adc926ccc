"""Our own Keras layers, which a shipped model.keras may name."""
