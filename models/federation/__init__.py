"""Federated training across hospitals, built on Flower."""

import os

from models.errors import require_extra

# Flower reads these on import. A hospital's machine must not send telemetry.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

require_extra("federated", "flwr", "`federate`")
