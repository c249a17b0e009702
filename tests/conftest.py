import os
import signal

from support import REPOSITORY

# The loops that graphs generate are cached here, and not in the user's home.
os.environ["XDG_CACHE_HOME"] = str(REPOSITORY / ".pytest_cache")

# A shell starts background jobs with Ctrl-C ignored, which the tests' programs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
