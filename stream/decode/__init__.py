"""Turns frames of text into columnar rows."""
