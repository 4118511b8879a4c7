"""Values on which layers that may not import each other must agree."""

# The file that marks a folder as an embedded store. The tailer does not search below such a folder.
STORE_MARKER = "laterank-store"
# The lasting share of wall time lost that pages, unless --page-score says otherwise.
PAGE_SCORE = 0.05
# Below this share of its expected bandwidth, a transfer is slow.
SLOW_TRANSFER_RATIO = 0.75
# Smaller collectives carry a loss or a flag, and often not in every step.
PAYLOAD_BYTES = 1 << 20
