"""Tests of the real trainer that a reviewer can run: noise, its low bits, clipping and canaries."""
