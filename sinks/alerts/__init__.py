"""Delivers incidents to the people who should hear of them."""
