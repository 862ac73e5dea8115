"""The rewrites that put a function's exchanges into one order and keep them there.

``ThreadTokens`` runs before all other rewrites, and chains the exchanges in the order of the
program. ``WorkInPlace`` lets them overwrite their inputs. ``Overlap`` runs last, and places the
local work between them.
"""

from pytensor.compile import optdb

from platoon_ops.schedule import debug_mode, inner_graphs, recompile, rejection
from platoon_ops.schedule.inplace import WorkInPlace
from platoon_ops.schedule.overlap import Overlap
from platoon_ops.schedule.printing import print_schedule
from platoon_ops.schedule.tokens import ThreadTokens

__all__ = ["print_schedule"]

# Every linker asks for "minimum_compile", whatever the mode's other rewrites.
_ALWAYS = ("minimum_compile", "fast_compile", "fast_run")

optdb.register("platoon_thread_tokens", ThreadTokens(), *_ALWAYS, position=-100)
optdb.register("platoon_work_in_place", WorkInPlace(), "fast_run", "inplace", position=50.05)
optdb.register("platoon_overlap", Overlap(), *_ALWAYS, position=1000)

inner_graphs.install()
recompile.install()
debug_mode.install()
rejection.install()
