"""The colours that TensorBoard's pictures share with the report's figures."""

# From Okabe and Ito's colour-blind-safe palette.
ORANGE, BLUE, GREEN = "#D55E00", "#0072B2", "#009E73"
