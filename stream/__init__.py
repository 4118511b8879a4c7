"""The decode, match and judge stages, and the Faust worker that wires them."""
