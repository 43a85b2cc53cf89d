"""What takes a frozen body's place once its outputs are cached."""

from torch import Tensor, nn


class CachedBody(nn.Module):
    """Takes rows that hold the features, and after them the outputs of any further layers."""

    def __init__(self, n_features: int, layer_widths: dict[str, int]) -> None:
        super().__init__()
        self._widths = [n_features, *layer_widths.values()]
        self.layers: dict[str, nn.Module] = {name: nn.Identity() for name in layer_widths}
        """Each gives its own columns, so a hook on it sees what one on the real layer saw."""

    def forward(self, rows: Tensor) -> Tensor:
        features, *outputs = rows.flatten(1).split(self._widths, dim=1)
        for layer, output in zip(self.layers.values(), outputs, strict=True):
            layer(output)
        return features
