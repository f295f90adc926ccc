"""Chooses noise, batches and steps for a target ε. What it chooses is charged, and so checked."""
