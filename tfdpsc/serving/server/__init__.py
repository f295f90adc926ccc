"""Serves an export, by a preview server or by tensorflow_model_server."""
