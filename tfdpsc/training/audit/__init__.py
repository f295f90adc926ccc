"""Tests of the real trainer that a reviewer can run: noise, clipping and canaries."""
