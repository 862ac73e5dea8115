"""The transports, compiled by Numba. Importing a module here compiles or loads it."""
