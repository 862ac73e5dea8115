"""Convolution and pooling, which :mod:`platoon_ops.training` exports, and batch norm's moments."""
