"""Selective classification: losses, scores, the calibration release and the rules made from it."""
