"""WGAN's generator and critic.

Shapes: B images, Z noise width, C channels, S image size.
"""

from dataclasses import dataclass

from torch import nn

from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class GanSizes:
    """The sizes of WGAN's generator and critic.

    Attributes:
        image_size: the side of the square images in pixels, a multiple of 4. It is at least 28, or with
            `strided` at least 8.
        channels: 1 for grey images, or 3 for colour.
        noise_width: the length of the random vector from which the generator makes an image.
        width: the channels of each network's narrowest hidden layer. The widest has four times as many.
        strided: whether the critic's convolutions halve the image themselves, and the generator's overlap.
            That is several times cheaper than the original's pooling.

    Example:
        >>> from purestep.tasks.catalogue import GanSizes
        >>> sizes = GanSizes(image_size=32, channels=3, strided=True)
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


def make_generator(sizes: GanSizes) -> nn.Module:
    """Returns a network of these `sizes` from noise, float [B, Z], to images [B, C, S, S] from -1 to 1."""
    side, width = sizes.image_size // 8, sizes.width
    kernel, padding = (4, 1) if sizes.strided else (2, 0)
    # Each convolution doubles the side. A larger first kernel adds one cell, which becomes 4 pixels.
    first_kernel = kernel + 1 if sizes.image_size % 8 else kernel
    layers: list[nn.Module] = [
        nn.Linear(sizes.noise_width, 4 * width * side**2),
        nn.ReLU(),
        nn.Unflatten(1, (4 * width, side, side)),
        nn.ConvTranspose2d(4 * width, 2 * width, first_kernel, 2, padding, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, kernel, 2, padding, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.ConvTranspose2d(width, sizes.channels, kernel, 2, padding),
        nn.Tanh(),
    ]
    return _initialise_and_chain(layers)


def make_critic(sizes: GanSizes, batch_norm: bool) -> nn.Module:
    """Returns a network from images, float [B, C, S, S], to their values, float [B].

    Args:
        sizes: the network's sizes.
        batch_norm: whether it has BatchNorm. A gradient penalty is per image, and so rules that out.
    """
    side = sizes.image_size
    widths = (sizes.channels, sizes.width, 2 * sizes.width, 4 * sizes.width)
    kernel, stride, padding = (4, 2, 1) if sizes.strided else (5, 1, 0)
    layers: list[nn.Module] = []
    for index in range(3):
        inputs, outputs = widths[index], widths[index + 1]
        layers.append(nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=not batch_norm))
        layers.append(nn.BatchNorm2d(outputs) if batch_norm else nn.Identity())
        layers.append(nn.LeakyReLU(0.2))
        side = side // 2 if sizes.strided else side - 4
        if not sizes.strided and index != 1:
            layers.append(nn.AvgPool2d(2))
            side //= 2
    return _initialise_and_chain([*layers, nn.Flatten(), nn.Linear(widths[3] * side**2, 1), nn.Flatten(0)])


def _initialise_and_chain(layers: list[nn.Module]) -> nn.Module:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
    return nn.Sequential(*layers)
