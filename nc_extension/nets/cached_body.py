"""The module that replaces a frozen body once its outputs are cached."""

from torch import Tensor, nn


class CachedBody(nn.Module):
    """Returns the features from cached rows, which hold them and then any other layers' outputs."""

    def __init__(self, n_features: int, layer_widths: dict[str, int]) -> None:
        super().__init__()
        self._widths = [n_features, *layer_widths.values()]
        self.layers: dict[str, nn.Module] = {name: nn.Identity() for name in layer_widths}
        """Each outputs its layer's cached columns, so hooks see what the real layer gave."""

    def forward(self, rows: Tensor) -> Tensor:
        features, *outputs = rows.flatten(1).split(self._widths, dim=1)
        for layer, output in zip(self.layers.values(), outputs, strict=True):
            layer(output)
        return features
