"""The colours that TensorBoard's pictures share with the report's figures."""

# From Okabe and Ito's colour-blind-safe palette.
ORANGE, BLUE, GREEN = "#D55E00", "#0072B2", "#009E73"

PART_COLOURS = {"features": "#A3265B", "competition": "#B8BEC6", "head": "#2F4B7C"}
"""They differ in lightness too, and are none of the methods' colours."""
