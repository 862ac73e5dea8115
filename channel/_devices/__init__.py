"""Devices: their names, binding a rank to one, and the arrays on them."""
