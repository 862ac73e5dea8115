import os
import signal

from channel._runtime.native_cache import object_code

pytest_plugins = ["worlds"]

# Collecting the tests makes a Worker of one rank in this process. It would bind itself to a GPU,
# and every job would inherit that choice.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A shell's background job, or one under nohup, ignores these signals, and so would every job that
# it starts. The tests that send one would then wait for ever.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)


def pytest_sessionstart():
    object_code()  # Otherwise the first job would compile the transports, and say so.
