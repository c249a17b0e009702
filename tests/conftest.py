import os

from support import REPOSITORY

# The loops that graphs generate are cached here, and not in the user's home.
os.environ["XDG_CACHE_HOME"] = str(REPOSITORY / ".pytest_cache")
