"""Warnings for the slips in hand-written programs that would give a wrong number in silence.

When a gradient is built, ``conventions`` works out from the marks which variables are one value
that the ranks share, and ``gradients`` records what each gradient therefore means. What the graph
cannot tell, ``first_call`` finds by comparing the ranks' values around a function's first call.
"""

from platoon_ops._checks.first_call import plan_first_call
from platoon_ops._checks.gradients import note_gradients
from platoon_ops._compat.observers import observe_functions, observe_gradients

observe_gradients(note_gradients)
observe_functions(plan_first_call)
