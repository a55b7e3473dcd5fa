import os

# They need the `frameworks` extra, which is slow to install. `make frameworks` sets the variable.
collect_ignore_glob = [] if "WITH_FRAMEWORKS" in os.environ else ["test_*.py"]
