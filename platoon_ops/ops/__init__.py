"""The Ops, a family a file. Their public names are in :mod:`platoon_ops`."""
