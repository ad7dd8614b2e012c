"""What the fork server imports, so that each worker starts with it. See `preload`."""

import gc
import importlib

_MODULES = (
    "slidemaps.cluster.local_cluster",
    "slidemaps.pipeline.tasks",
    "numpy.ma",  # np.unique imports it on first use
)

# Imports create almost no garbage, and collecting would take a sixth of their time.
gc.disable()
for module in _MODULES:
    importlib.import_module(module)
gc.freeze()  # so that a worker's collections do not copy the memory that it shares
gc.enable()
