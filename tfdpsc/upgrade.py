"""All that is known about what earlier versions stored.

Each function takes stored content and returns it in today's form. That happens in memory, since a
folder may be read-only, so the rest of the code knows only one form of everything.
"""

# Data: records and schemas.


# Models: networks and layers.


# Privacy and training: ledgers, reports and checkpoints.


# Selection and serving: calibration releases, rules and exports.


# Runs: executions and manifests.
