"""WGAN's generator and critic. Shapes: B images, Z noise width, C channels, S image size."""

from dataclasses import dataclass

from torch import nn

from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class GanSizes:
    """The sizes of WGAN's generator and critic.

    The widest layer of each network has 4 · `width` channels.

    With `strided`, the critic's convolutions halve the image themselves and the generator's overlap.
    That is several times cheaper than the original's pooling.
    """

    image_size: int = 100
    channels: int = 1
    noise_width: int = 256
    width: int = 64
    strided: bool = False

    def __post_init__(self) -> None:
        require_int("GanSizes.image_size", self.image_size, minimum=8 if self.strided else 28)
        require(self.image_size % 4 == 0, "GanSizes.image_size must be a multiple of 4.")
        require(self.channels in (1, 3), "GanSizes.channels must be 1 for grey, or 3 for colour.")
        require_int("GanSizes.noise_width", self.noise_width)
        require_int("GanSizes.width", self.width)


def generator(sizes: GanSizes) -> nn.Module:
    """Noise [B, Z] to images [B, C, S, S] from -1 to 1."""
    side, widths = sizes.image_size // 8, (4 * sizes.width, 2 * sizes.width, sizes.width, sizes.channels)
    layers: list[nn.Module] = [
        nn.Linear(sizes.noise_width, widths[0] * side**2),
        nn.ReLU(),
        nn.Unflatten(1, (widths[0], side, side)),
    ]
    for index in range(3):
        kernel = 2 + 2 * sizes.strided + (index == 0 and sizes.image_size % 8 > 0)
        layers.append(
            nn.ConvTranspose2d(
                widths[index], widths[index + 1], kernel, 2, int(sizes.strided), bias=index == 2
            )
        )
        layers += [nn.Tanh()] if index == 2 else [nn.BatchNorm2d(widths[index + 1]), nn.ReLU()]
    return _initialised(layers)


def critic(sizes: GanSizes, batch_norm: bool) -> nn.Module:
    """Images [B, C, S, S] to values [B]. A gradient penalty, being per image, rules out BatchNorm."""
    side, widths = sizes.image_size, (sizes.channels, sizes.width, 2 * sizes.width, 4 * sizes.width)
    layers: list[nn.Module] = []
    for index in range(3):
        shape = (4, 2, 1) if sizes.strided else (5, 1, 0)
        layers.append(nn.Conv2d(widths[index], widths[index + 1], *shape, bias=not batch_norm))
        layers += [nn.BatchNorm2d(widths[index + 1]) if batch_norm else nn.Identity(), nn.LeakyReLU(0.2)]
        side = side // 2 if sizes.strided else side - 4
        if not sizes.strided and index != 1:
            layers.append(nn.AvgPool2d(2))
            side //= 2
    return _initialised([*layers, nn.Flatten(), nn.Linear(widths[3] * side**2, 1), nn.Flatten(0)])


def _initialised(layers: list[nn.Module]) -> nn.Module:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
    return nn.Sequential(*layers)
