"""Times the models of benchmarks/workloads in PyTorch: models.py THREADS NAME"""

import sys
from collections.abc import Callable
from itertools import pairwise

import torch
import workloads as w
from torch import Tensor, nn
from torch.nn import functional

Task = tuple[nn.Module, Callable[[], Tensor]]


def mlp(widths: list[int], activation: type[nn.Module]) -> nn.Module:
    return nn.Sequential(*[m for a, b in pairwise(widths) for m in (nn.Linear(a, b), activation())][:-1])


def classify(model: nn.Module, x: Tensor) -> Task:
    if x.dim() == 4:  # the faster layout
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    y = torch.randint(0, 10, [len(x)])
    return model, lambda: functional.cross_entropy(model(x), y)


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class Pooled(nn.Module):
    def __init__(self, axes: list[int]) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axes)


class LastStep(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[0][:, -1]


def residual_cnn() -> Task:
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    model = nn.Sequential(conv(3, 16, 3), nn.ReLU(), *blocks, Pooled([2, 3]), nn.Linear(64, 10))
    return classify(model, torch.randn(32, 3, 32, 32))


def depthwise() -> Task:
    layers = [conv(3, 32, 3, 2), conv(32, 32, 3, 1, 32), conv(32, 64, 1), conv(64, 64, 3, 2, 64), conv(64, 128, 1)]
    body = [m for layer in layers for m in (layer, nn.ReLU())]
    return classify(nn.Sequential(*body, Pooled([2, 3]), nn.Linear(128, 10)), torch.randn(32, 3, 32, 32))


def hand_loss() -> Task:
    model, x, y = mlp([20, 64, 100], nn.Tanh), torch.randn(256, 20), torch.randn(256, 50)

    def loss() -> Tensor:
        mean, raw = model(x).chunk(2, 1)
        spread = functional.softplus(raw) + 0.01
        return (torch.log(spread) + 0.5 * ((y - mean) / spread).square() + 0.1 * mean.abs()).mean()

    return model, loss


def physics() -> Task:
    model, points = mlp([1, 40, 40, 40, 1], nn.Tanh), torch.rand(200, 1)

    def loss() -> Tensor:
        t = points.detach().requires_grad_()
        u = model(t)
        (velocity,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (acceleration,) = torch.autograd.grad(velocity.sum(), t, create_graph=True)
        return (acceleration + u - torch.sin(t)).square().mean()

    return model, loss


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, kernel, stride, groups), nn.ReLU())


def vgg() -> Task:
    stages = [nn.Sequential(unit(a, b, 3), unit(b, b, 3), nn.MaxPool2d(2)) for a, b in pairwise([3, 48, 96, 192, 384])]
    return classify(nn.Sequential(*stages, nn.Flatten(), nn.Linear(384 * 9, 10)), torch.randn(24, 3, 56, 56))


def mobile_net() -> Task:
    widths = pairwise([32, 64, 128, 128, 256, 256, 512, 512, 512])
    blocks = [nn.Sequential(unit(a, a, 3, 2 if b > max(a, 64) else 1, a), unit(a, b, 1)) for a, b in widths]
    model = nn.Sequential(unit(3, 32, 3, 2), *blocks, Pooled([2, 3]), nn.Linear(512, 10))
    return classify(model, torch.randn(32, 3, 96, 96))


class Patches(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).flatten(2).mT


def vit() -> Task:
    blocks = [
        nn.TransformerEncoderLayer(192, 3, 768, 0, nn.GELU("tanh"), batch_first=True, norm_first=True) for _ in range(6)
    ]
    model = nn.Sequential(Patches(3, 192, 8, 8), *blocks, Pooled([1]), nn.LayerNorm(192), nn.Linear(192, 10))
    return classify(model, torch.randn(24, 3, 80, 80))


def resnet() -> Task:
    blocks = [Residual(a, b, b // a) for a, b in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    model = nn.Sequential(unit(3, 64, 3), *blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(512, 10))
    return classify(model, torch.randn(64, 3, 32, 32))


def tagger() -> Task:
    lstm, head = nn.LSTM(256, 512, 2), nn.Linear(512, 10)
    x, y = torch.randn(64, 32, 256), torch.randint(0, 10, [64 * 32])
    return nn.ModuleList([lstm, head]), lambda: functional.cross_entropy(head(lstm(x)[0]).flatten(0, 1), y)


class UNet(nn.Module):
    """One level, with all those below it."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = self.two_convolutions(inputs, width)
        self.below = None
        if depth > 0:
            grow = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.below = nn.Sequential(nn.MaxPool2d(2), UNet(width, 2 * width, depth - 1), grow)
            self.up = self.two_convolutions(2 * width, width)

    @staticmethod
    def two_convolutions(inputs: int, outputs: int) -> nn.Module:
        units = [(nn.Conv2d(i, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()) for i in (inputs, outputs)]
        return nn.Sequential(*units[0], *units[1])

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down(x)
        return fine if self.below is None else self.up(torch.cat([fine, self.below(fine)], 1))


def unet() -> Task:
    model = nn.Sequential(UNet(3, 32, 3), nn.Conv2d(32, 3, 1)).to(memory_format=torch.channels_last)
    clean = torch.rand(8, 3, 64, 64).to(memory_format=torch.channels_last)
    noisy = clean + 0.3 * torch.randn_like(clean)
    return model, lambda: functional.mse_loss(model(noisy), clean)


LARGE: dict[str, Callable[[], Task]] = {
    "unet": unet,
    "resnet": resnet,
    "lstm": tagger,
    "vgg": vgg,
    "mobile_net": mobile_net,
    "vit": vit,
    "gru": lambda: classify(
        nn.Sequential(LastStep(nn.GRU(120, 400, 2, batch_first=True)), nn.Linear(400, 10)), torch.randn(48, 50, 120)
    ),
    "mlp_2048": lambda: classify(mlp([2048, 2048, 2048, 2048, 10], nn.ReLU), torch.randn(256, 2048)),
}
TASKS: dict[str, Callable[[], Task]] = {
    "odd_widths": lambda: classify(mlp([301, 37, 301, 10], nn.GELU), torch.randn(50, 301)),
    "batch_1": lambda: classify(mlp([100, 64, 64, 10], nn.ReLU), torch.randn(1, 100)),
    "batch_7": lambda: classify(mlp([200, 301, 37, 10], nn.Tanh), torch.randn(7, 200)),
    "batch_2048": lambda: classify(mlp([64, 128, 128, 10], nn.GELU), torch.randn(2048, 64)),
    "float64": lambda: classify(mlp([100, 128, 64, 10], nn.Tanh).double(), torch.randn(128, 100).double()),
    "residual_cnn": residual_cnn,
    "depthwise": depthwise,
    "small_lstm": lambda: classify(
        nn.Sequential(LastStep(nn.LSTM(28, 96, batch_first=True)), nn.Linear(96, 10)), torch.randn(32, 28, 28)
    ),
    "hand_loss": hand_loss,
    "physics": physics,
    "embedding": lambda: classify(
        nn.Sequential(nn.Embedding(50000, 64), Pooled([1]), nn.Linear(64, 10)), torch.randint(0, 50000, [256, 20])
    ),
}


def main() -> None:
    threads, name = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    model, loss = (TASKS | LARGE)[name]()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    steps = 1 if name in LARGE else 8 if name in ("residual_cnn", "depthwise", "embedding") else 60

    def run_round() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    w.report(f"pytorch/{threads}t", name, run_round, steps)


if __name__ == "__main__":
    main()
