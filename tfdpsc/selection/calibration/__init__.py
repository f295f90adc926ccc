"""The one noisy release from the calibration data, and the thresholds chosen from it."""
