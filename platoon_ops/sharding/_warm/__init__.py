"""``sharding.function(..., ranks=n)`` in a process that is no rank.

The caller (`caller`) sends the serial graph (`program`) to the warm ranks, where each compiles its
part (`rank`). Arguments, results and the values of shared variables lie in memory that all of them
map (`memory`), so a call sends only what has moved since the last one (`values`).

The ranks hold no state of their own. A shared variable's array in the caller *is* the memory that
they read and update. So it is never out of date for ``get_value`` or for a serial function, and
ranks that end take nothing with them.
"""
